#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

namespace tessera::tools {

/// Shows how training goes: on a terminal in one line that is rewritten, and else in a line
/// "step N loss X" for each step, with the pace in a line of its own now and then.
class Progress {
 public:
  /// It goes from the step after `done` to the step `steps`.
  Progress(int64_t done, int64_t steps, int64_t tokens_per_step);

  /// `reference` is the loss of one rank, to show beside it. `imbalance` is that of the experts.
  void report(int64_t step, double loss, std::optional<double> reference,
              std::optional<double> imbalance);
  /// Prints a line that stays, in place of any that would be rewritten.
  static void print_line(const std::string& line);

 private:
  using Clock = std::chrono::steady_clock;

  int64_t done_;
  int64_t steps_;
  int64_t tokens_per_step_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point last_pace_ = start_;
};

}  // namespace tessera::tools
