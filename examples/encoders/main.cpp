// tessera-encode: runs BERT or the encoder of T5 from a Hugging Face folder, on any mesh.

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <iostream>
#include <sstream>

#include <CLI/CLI.hpp>

#include "tessera/tessera.h"

#include "examples/encoders/bert.h"
#include "examples/encoders/t5.h"

using namespace tessera;
using namespace tessera::examples;

namespace {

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

int simulated_ranks(const std::string& mesh) {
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
Tensor padded_ids(const std::string& text) {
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

/// What `attention` computes for these models, with all scores in memory.
DTensor composed_attention(const DTensor& q, const DTensor& k, const DTensor& v,
                           const AttentionOptions& options) {
  DTensor scores = matmul(q, transpose(k, 2, 3)) *
                   options.scale.value_or(1 / std::sqrt(static_cast<double>(q.size(3))));
  if (options.bias.defined()) scores = scores + options.bias;
  scores = where(reshape(options.key_mask, {q.size(0), 1, 1, -1}), scores, -INFINITY);
  return matmul(softmax(scores, -1), v);
}

std::unique_ptr<Encoder> load(const Flags& flags, const DeviceMesh& mesh, bool has_tp) {
  const ConfigFile config(flags.folder + "/config.json");
  std::unique_ptr<Encoder> model;
  if (config.choice("model_type", {"bert", "t5"}) == "t5") {
    model = std::make_unique<T5Encoder>(config);
  } else {
    model = std::make_unique<Bert>(config);
  }
  if (has_tp) nn::parallelize(*model, mesh["tp"], model->tensor_parallel_plan());
  if (flags.random_weights) {
    nn::initialize(*model, mesh);
    return model;
  }
  const SafetensorsReader files = SafetensorsReader::open(flags.folder);
  PretrainedOptions options;
  for (const std::string& name : files.names()) {
    for (const std::string& start : model->unused_weights()) {
      if (name.starts_with(start)) options.ignored.push_back(name);
    }
  }
  load_pretrained(*model, mesh, files, options);
  return model;
}

void run(World& world, const Flags& flags) {
  const std::vector<MeshDim> dims = parse_mesh_dims(flags.mesh);
  const DeviceMesh mesh(world, dims, {.device = parse_device(flags.device)});
  Placements placements;
  for (const MeshDim& dim : dims) {
    placements.push_back(dim.name == "tp" ? Placement(Replicate())
                                          : Shard(dim.name == "dp" ? 0 : 1));
  }
  const DTensor ids =
      distribute_tensor(padded_ids(flags.ids), mesh, placements, {.from_own_copy = true});
  const std::unique_ptr<Encoder> model =
      load(flags, mesh, std::ranges::count(dims, "tp", &MeshDim::name) > 0);

  const NoGrad no_grad;
  const int64_t weights = memory_stats(mesh.device()).bytes_in_use;
  reset_peak_memory();
  const DTensor is_token = ids >= 0;
  const DTensor features =
      (*model)(maximum(ids, 0), is_token, flags.composed ? composed_attention : attention);
  const int64_t peak = memory_stats(mesh.device()).peak_bytes - weights;

  const DTensor counts = unsqueeze(is_token, 2);
  const std::vector<float> means =
      (sum(where(counts, features, 0), 1) / sum(counts, 1)).to_vector<float>();
  const Tensor all = flags.output.empty() ? Tensor() : features.full_tensor().local();
  if (world.rank() != 0) return;
  if (all.defined()) save_safetensors(flags.output, {{"features", all}});
  for (int64_t i = 0; i < std::ssize(means); ++i) {
    std::cout << means[i] << ((i + 1) % features.size(2) == 0 ? '\n' : ' ');
  }
  std::fprintf(stderr, "rank 0 held at most %.1f MB beside its weights\n",
               static_cast<double>(peak) / 1e6);
}

}  // namespace

int main(int argc, char** argv) {
  CLI::App app(
      "Runs BERT (such as all-MiniLM-L6-v2) or the encoder of T5, and prints a line for each row: "
      "the mean of its tokens' features. It takes token ids, since it has no WordPiece or "
      "SentencePiece tokenizer.");
  Flags flags(app);
  CLI11_PARSE(app, argc, argv);
  try {
    return launch(argc, argv, [&](World& world) { run(world, flags); },
                  {.simulated_ranks = simulated_ranks(flags.mesh)});
  } catch (const Error& error) {
    std::cerr << "tessera-encode: " << error.what() << '\n';
    return 1;
  }
}
