#include "tessera/collectives/flight/rank_state.h"

#include "tessera/base/detail/format.h"

namespace tessera::detail {
namespace {

using flight::Ending;
using Entry = FlightRecords::Entry;
using Rank = FlightRecords::Rank;
using State = FlightEntry::State;

/// A cause without its leading "rank 3: ".
std::string_view without_rank(std::string_view cause) {
  const size_t end = cause.find_first_not_of("0123456789", 5);
  const bool has_rank =
      cause.starts_with("rank ") && end != std::string_view::npos && cause.substr(end, 2) == ": ";
  return has_rank ? cause.substr(end + 2) : cause;
}

}  // namespace

std::string describe_signal(int signal) {
  const std::map<int, std::string_view> names = {{2, "SIGINT"},   {4, "SIGILL"},   {6, "SIGABRT"},
                                                 {7, "SIGBUS"},   {8, "SIGFPE"},   {9, "SIGKILL"},
                                                 {10, "SIGUSR1"}, {11, "SIGSEGV"}, {15, "SIGTERM"}};
  return names.contains(signal) ? std::string(names.at(signal)) : text("signal {}", signal);
}

const Entry* open_entry(const Rank& rank) {
  for (const State state : {State::awaited, State::started}) {
    for (const Entry& entry : rank.entries) {
      if (entry.state == state) return &entry;
    }
  }
  return nullptr;
}

std::string describe_position(const FlightRecords& records, const Rank& rank) {
  if (const Entry* open = open_entry(rank)) {
    return text("{} {}", open->state == State::awaited ? "in" : "after starting",
                records.describe(*open));
  }
  if (!rank.entries.empty()) return text("after {}", records.describe(rank.entries.back()));
  return rank.started.empty() && !rank.is_cut_short ? "before its first collective"
                                                    : "at an unknown place";
}

std::string describe_state(const FlightRecords& records, const Rank& rank) {
  const std::string position = describe_position(records, rank);
  switch (rank.ending) {
    case Ending::none:
      return text("was last seen {}{}", position,
                  rank.was_told_to_end() ? ", and got SIGTERM" : "");
    case Ending::returned:
      return "returned from its program";
    case Ending::failed:
      return text("failed {}: {}", position, without_rank(rank.cause));
    case Ending::timed_out:
      return text("timed out {}", position);
    case Ending::stopped:
      return text("was told to stop {}", position);
    case Ending::signalled:
      return text("was ended by {} {}", describe_signal(rank.signal), position);
    case Ending::exited:
      return text("called exit {}", position);
  }
  return {};
}

}  // namespace tessera::detail
