#include "tools/run/options.h"

#include <algorithm>
#include <charconv>

#include "tessera/base/detail/format.h"

namespace tessera::run {
namespace {

using detail::fail;

constexpr std::string_view kRanksMark = "{ranks}";
constexpr int kMostRanks = 1 << 21;
constexpr double kMostPause = 86400;

template <class Number>
std::optional<Number> number_in(std::string_view given, Number least, Number most) {
  Number value{};
  const auto [end, error] = std::from_chars(given.begin(), given.end(), value);
  if (error != std::errc() || end != given.end() || !(value >= least && value <= most)) return {};
  return value;
}

void set_option(Options& options, const std::string& name, const std::string& value) {
  if (name == "--max-restarts") {
    const auto count = number_in(value, 0, 1'000'000'000);
    if (!count) fail("--max-restarts is \"{}\"; it must be a whole number, 0 or more", value);
    options.max_restarts = *count;
  } else if (name == "--pause") {
    const auto seconds = number_in(value, 0.0, kMostPause);
    if (!seconds) fail("--pause is \"{}\"; it must be seconds from 0 to {}", value, kMostPause);
    options.first_pause = *seconds;
  } else if (name == "--ranks") {
    const size_t colon = value.find(':');
    const auto least = number_in(value.substr(0, colon), 1, kMostRanks);
    const auto most = number_in(value.substr(colon + 1), least.value_or(1), kMostRanks);
    if (!least || !most) {
      fail("--ranks is \"{}\"; it must be MIN:MAX, such as 6:8, with 1 <= MIN <= MAX <= {}", value,
           kMostRanks);
    }
    options.least_ranks = *least;
    options.most_ranks = *most;
  } else {
    fail("there is no option {}; see --help", name);
  }
}

}  // namespace

const std::string_view kUsage = R"(Usage: tessera-run [OPTIONS] -- COMMAND...

Runs a job, such as `mpirun -n 8 tessera-train --run DIR`, and starts it again when it fails,
unless it was refused for bad input or has failed twice at one step. No shell reads the command.

  --max-restarts N   how often to start it again; by default 10
  --pause SECONDS    before a restart; by default 1. It doubles while the job gets no further
  --ranks MIN:MAX    put MAX for {ranks} in the command, or fewer if so many cannot start

Signals are passed on. SIGTERM becomes SIGUSR1 for a job that takes stop requests, which then
saves and ends with the status 75. On several hosts, set TESSERA_FLIGHT_DIR to a shared folder.
)";

std::vector<std::string> Options::command_for(int ranks) const {
  std::vector<std::string> words = command;
  for (std::string& word : words) {
    for (size_t at = 0; (at = word.find(kRanksMark, at)) != std::string::npos;) {
      word.replace(at, kRanksMark.size(), std::to_string(ranks));
    }
  }
  return words;
}

std::optional<Options> parse_options(const std::vector<std::string>& words) {
  Options options;
  auto word = words.begin();
  for (; word != words.end() && word->starts_with("-") && *word != "--"; ++word) {
    if (*word == "-h" || *word == "--help") return std::nullopt;
    const size_t equals = word->find('=');
    const std::string name = word->substr(0, equals);
    if (equals != std::string::npos) {
      set_option(options, name, word->substr(equals + 1));
    } else {
      set_option(options, name, word + 1 != words.end() ? *++word : "");
    }
  }
  if (word != words.end() && *word == "--") ++word;
  options.command.assign(word, words.end());
  if (options.command.empty()) fail("there is no command to run; give it after --, and see --help");
  const bool has_mark = std::ranges::any_of(options.command, [](const std::string& part) {
    return part.find(kRanksMark) != std::string::npos;
  });
  if (has_mark && options.most_ranks == 0) {
    fail("the command has {} in it; add --ranks MIN:MAX", kRanksMark);
  }
  if (!has_mark && options.most_ranks != 0) {
    fail("--ranks needs {0} in the command, as in mpirun -n {0}", kRanksMark);
  }
  return options;
}

}  // namespace tessera::run
