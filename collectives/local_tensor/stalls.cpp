#include "tessera/collectives/local_tensor/stalls.h"

#include "tessera/collectives/detail/rank_list.h"
#include "tessera/collectives/flight/diagnosis.h"
#include "tessera/collectives/flight/rank_state.h"

namespace tessera::detail {

using State = Scheduler::State;

std::vector<int> StallAnalysis::ranks_that_are(State state) const {
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(awaited); ++rank) {
    if (scheduler.state(rank) == state) ranks.push_back(rank);
  }
  return ranks;
}

FlightRecords StallAnalysis::records() const {
  constexpr int kEntries = 64;
  FlightRecords records;
  for (int rank = 0; rank < std::ssize(awaited); ++rank) {
    records.add(store.log(rank).image(kEntries), "a simulated rank");
  }
  return records;
}

std::string StallAnalysis::find_cause() const {
  return detail::find_cause(records(), Evidence::answers);
}

std::string StallAnalysis::describe_deadlock() const {
  constexpr size_t kMostLines = 16;
  const std::vector<int> blocked = ranks_that_are(State::blocked);
  std::string message = "deadlock: " + find_cause();
  for (const int rank : std::span(blocked).first(std::min(blocked.size(), kMostLines))) {
    message += text("\n  rank {} waits in {} for {}", rank, awaited[rank]->describe(),
                    name_ranks(awaited[rank]->awaited_ranks()));
  }
  if (blocked.size() > kMostLines) message += text("\n  {} more wait", blocked.size() - kMostLines);
  const std::vector<int> finished = ranks_that_are(State::finished);
  if (!finished.empty()) message += text("\n  finished: {}", describe_ranks(finished));
  return message;
}

std::string StallAnalysis::blame_running_ranks(double seconds) const {
  const std::vector<int> running = ranks_that_are(State::running);
  // Those that are ready wait only for their turn, so they are not absent of their own doing.
  std::vector<int> held_up;
  std::ranges::merge(ranks_that_are(State::blocked), ranks_that_are(State::ready),
                     std::back_inserter(held_up));
  const FlightRecords known = records();
  const std::string cause = text("it was busy elsewhere for {} s (TESSERA_TIMEOUT), and held up {}",
                                 seconds, name_ranks(held_up));
  for (const int rank : running) store.log(rank).end(flight::Ending::failed, cause);
  return text(
      "{} gave up after {} s (TESSERA_TIMEOUT)\n  {} never arrived at another collective: {} was "
      "busy elsewhere {}",
      name_ranks(held_up), seconds, name_ranks(running),
      running.size() == 1 ? "it" : text("rank {}", running[0]),
      describe_position(known, known.ranks.at(running[0])));
}

}  // namespace tessera::detail
