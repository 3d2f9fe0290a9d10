#pragma once

// The command line of tessera-encode.

#include <algorithm>
#include <charconv>
#include <sstream>

#include <CLI/CLI.hpp>

#include "tessera/tessera.h"

namespace tessera::examples {

struct Flags {
  explicit Flags(CLI::App& app) {
    app.add_option("folder", folder, "With config.json and safetensors")->required();
    app.add_option("--ids", ids, "Token ids, with a comma between rows: \"101 7592 102, 101 102\"")
        ->required();
    app.add_option("--mesh", mesh, "Sizes of dp (rows), cp (tokens) and tp (weights): cp=2,tp=3");
    app.add_option("--output", output, "Save all tokens' features as this safetensors file");
    app.add_flag("--random-weights", random_weights, "Read only config.json");
    app.add_flag("--composed", composed, "Attend with plain ops, to compare the memory");
    app.add_option("--device", device, "cpu or cuda");
  }

  std::string folder;
  std::string ids;
  std::string mesh = "tp=1";
  std::string output;
  bool random_weights = false;
  bool composed = false;
  std::string device = "cpu";
};

inline int simulated_ranks(const std::string& mesh) {
  double ranks = 1;
  for (const MeshDim& dim : parse_mesh_dims(mesh)) {
    if (dim.name != "dp" && dim.name != "cp" && dim.name != "tp") {
      throw Error("--mesh " + mesh + " has the dim " + dim.name + "; use dp, cp and tp");
    }
    ranks *= static_cast<double>(std::abs(dim.size));
  }
  if (find_launcher()) return 0;
  if (ranks > kMaxSimulatedRanks) {
    throw Error("--mesh " + mesh + " has more ranks than the simulator's " +
                std::to_string(kMaxSimulatedRanks) + "; use mpirun");
  }
  return static_cast<int>(ranks);
}

/// [rows, the longest row's length], with -1 for padding.
inline Tensor padded_ids(const std::string& text) {
  std::vector<std::vector<int64_t>> rows;
  size_t longest = 0;
  std::istringstream lines(text + ",");
  for (std::string line; std::getline(lines, line, ',');) {
    std::vector<int64_t>& row = rows.emplace_back();
    std::istringstream words(line);
    for (std::string word; words >> word;) {
      const char* end = word.data() + word.size();
      if (std::from_chars(word.data(), end, row.emplace_back(-1)).ptr != end || row.back() < 0) {
        throw Error("--ids has '" + word + "'; give the numbers that the model's tokenizer makes");
      }
    }
    if (row.empty()) {
      throw Error("row " + std::to_string(rows.size()) + " of --ids is empty; give it a token id");
    }
    longest = std::max(longest, row.size());
  }
  std::vector<int64_t> all;
  for (std::vector<int64_t>& row : rows) {
    row.resize(longest, -1);
    all.insert(all.end(), row.begin(), row.end());
  }
  return Tensor::from(all, {std::ssize(rows), -1});
}

}  // namespace tessera::examples
