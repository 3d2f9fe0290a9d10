#include "tools/train/metrics.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <numeric>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "tessera/base/error.h"

namespace tessera::tools {
namespace {

/// How many bytes the file's whole lines take that are of the steps up to `done`. Another kind of
/// file is refused, since the rest is cut off.
int64_t bytes_to_keep(const std::string& path, int64_t done) {
  std::ifstream file(path, std::ios::binary);
  int64_t kept = 0;
  for (std::string line; std::getline(file, line); kept += std::ssize(line) + 1) {
    if (kept == 0 && !line.starts_with(R"({"step":)")) {
      throw Error(path + ": it holds something other than metrics; give --metrics another file");
    }
    const auto row = nlohmann::json::parse(line, nullptr, false);
    if (done == 0 || file.eof() || !row.is_object() ||
        !(row.value("step", nlohmann::json()) <= done))
      break;
  }
  return kept;
}

}  // namespace

Metrics::Metrics(const std::string& path, int64_t done) : path_(path), done_(done) {
  if (path.empty()) return;
  std::error_code ignored;
  std::filesystem::create_directories(std::filesystem::path(path).parent_path(), ignored);
  if (std::filesystem::is_regular_file(path, ignored)) {
    std::filesystem::resize_file(path, bytes_to_keep(path, done), ignored);
  }
  file_.open(path, std::ios::app);
  if (!file_)
    throw Error(fmt::format("{}: {}; give --metrics a writable file", path, std::strerror(errno)));
}

void Metrics::write(const std::string& line) {
  if (path_.empty() || file_ << line << std::endl) return;
  throw Error(fmt::format("{}: {}", path_, std::strerror(errno)));
}

void Metrics::add_step(int64_t step, double loss, double lr, double seconds,
                       std::optional<double> imbalance) {
  losses_.push_back(static_cast<float>(loss));
  nlohmann::ordered_json line = {{"step", step}, {"loss", loss}, {"lr", lr}, {"seconds", seconds}};
  if (imbalance) line["imbalance"] = *imbalance;
  write(line.dump());
}

void Metrics::add_evaluation(int64_t step, const models::Evaluation& evaluation) {
  write(nlohmann::ordered_json{{"step", step},
                               {"eval_loss", evaluation.loss()},
                               {"perplexity", evaluation.perplexity()},
                               {"tokens", evaluation.labels}}
            .dump());
}

std::string Metrics::plot() const {
  constexpr int64_t kMostColumns = 60;
  constexpr int kRows = 8;
  const int64_t steps = std::ssize(losses_);
  if (steps < 2) return "";
  // A column shows the mean of its steps.
  std::vector<double> means(std::min(steps, kMostColumns));
  for (int64_t column = 0; column < std::ssize(means); ++column) {
    const auto first = losses_.begin() + steps * column / std::ssize(means);
    const auto end = losses_.begin() + steps * (column + 1) / std::ssize(means);
    means[column] = std::accumulate(first, end, 0.0) / static_cast<double>(end - first);
  }
  const auto [low, high] = std::ranges::minmax(means);
  std::vector<std::string> rows(kRows);
  for (size_t column = 0; column < means.size(); ++column) {
    std::string& row =
        rows[high > low ? std::lround((high - means[column]) / (high - low) * (kRows - 1)) : 0];
    row.resize(column, ' ');
    row += '*';
  }
  std::string text = fmt::format("the loss from step {} to {}:\n", done_ + 1, done_ + steps);
  for (int row = 0; row < kRows; ++row) {
    const bool has_label = row == 0 || row == kRows - 1;
    text += fmt::format("{:>8} |{}\n",
                        has_label ? fmt::format("{:.3f}", row == 0 ? high : low) : "", rows[row]);
  }
  return text;
}

}  // namespace tessera::tools
