#pragma once

#include <fstream>
#include <optional>
#include <string>
#include <vector>

#include "tessera/models/training.h"

namespace tessera::tools {

/// What a run has measured: a line of JSON for each step and each evaluation, and at the end a
/// plot.
class Metrics {
 public:
  /// Without a path it keeps only the losses. A file's lines up to the step `done` stay, so that of
  /// a resumed run is the one that an unbroken run writes.
  Metrics(const std::string& path, int64_t done);

  void add_step(int64_t step, double loss, double lr, double seconds,
                std::optional<double> imbalance);
  void add_evaluation(int64_t step, const models::Evaluation& evaluation);

  /// A few lines that show how the loss went; none for fewer than two steps.
  std::string plot() const;

 private:
  void write(const std::string& line);

  std::string path_;
  std::ofstream file_;
  int64_t done_;
  std::vector<float> losses_;
};

}  // namespace tessera::tools
