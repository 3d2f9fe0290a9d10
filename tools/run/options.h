#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tessera::run {

extern const std::string_view kUsage;

struct Options {
  /// With `ranks` in place of each `{ranks}`.
  std::vector<std::string> command_for(int ranks) const;

  int max_restarts = 10;
  double first_pause = 1;
  /// Both zero without `--ranks`.
  int least_ranks = 0;
  int most_ranks = 0;
  std::vector<std::string> command;
};

/// None if help is asked for. A mistake throws an Error.
std::optional<Options> parse_options(const std::vector<std::string>& words);

}  // namespace tessera::run
