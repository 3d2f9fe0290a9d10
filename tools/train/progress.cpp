#include "tools/train/progress.h"

#include <cmath>

#include <fmt/core.h>
#include <unistd.h>

#include "tools/common/command_line.h"

namespace tessera::tools {
namespace {

std::string duration_text(double seconds) {
  const auto whole = std::llround(seconds);
  if (whole < 60) return fmt::format("{} s", whole);
  if (whole < 3600) return fmt::format("{} min {} s", whole / 60, whole % 60);
  return fmt::format("{} h {} min", whole / 3600, whole / 60 % 60);
}

// mpirun gives its ranks a terminal even when its own output goes to a file.
bool is_on_terminal() { return isatty(STDOUT_FILENO) != 0 && !find_launcher(); }

}  // namespace

void Progress::print_line(const std::string& line) {
  print_now((is_on_terminal() ? "\r\x1b[K" : "") + line + "\n");
}

Progress::Progress(int64_t done, int64_t steps, int64_t tokens_per_step)
    : done_(done), steps_(steps), tokens_per_step_(tokens_per_step) {}

void Progress::report(int64_t step, double loss, std::optional<double> reference,
                      std::optional<double> imbalance) {
  using namespace std::chrono_literals;
  const Clock::time_point now = Clock::now();
  const double each =
      std::chrono::duration<double>(now - start_).count() / static_cast<double>(step - done_);
  const std::string pace =
      fmt::format("{:.0f} tokens/s, {} left", static_cast<double>(tokens_per_step_) / each,
                  duration_text(each * static_cast<double>(steps_ - step)));
  std::string line = fmt::format("step {} loss {:.6f}", step, loss);
  if (reference) line += fmt::format("  (one rank: {:.6f})", *reference);
  if (imbalance) line += fmt::format("  busiest expert {:.2f}x", *imbalance);
  const bool milestone =
      step == done_ + 1 || step == steps_ || step % std::max<int64_t>(steps_ / 10, 1) == 0;
  if (is_on_terminal()) {
    // A line that wrapped could not be overwritten, so wrapping is off for those that will be.
    return print_now(milestone ? fmt::format("\r\x1b[K{}  {}\n", line, pace)
                               : fmt::format("\r\x1b[K\x1b[?7l{}  {}\x1b[?7h", line, pace));
  }
  print_now(line + "\n");
  if (!milestone && now - last_pace_ < 10s) return;
  last_pace_ = now;
  print_now("  " + pace + "\n");
}

}  // namespace tessera::tools
