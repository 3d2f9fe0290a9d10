#include "tessera/collectives/flight/waits.h"

#include <algorithm>

#include "tessera/collectives/detail/rank_list.h"
#include "tessera/collectives/flight/rank_state.h"

namespace tessera::detail {
namespace {

using flight::Ending;
using Entry = FlightRecords::Entry;
using Rank = FlightRecords::Rank;
using State = FlightEntry::State;

/// The members that have not started `entry`, or of whom nothing is known.
std::vector<int> absent_from(const FlightRecords& records, const Entry& entry) {
  std::vector<int> absent;
  const auto queue = records.queues.find(entry.queue);
  if (queue == records.queues.end()) return absent;
  for (const int member : queue->second.members()) {
    const auto rank = records.ranks.find(member);
    if (rank == records.ranks.end() || !rank->second.started.contains(entry.queue) ||
        rank->second.started.at(entry.queue) <= entry.sequence) {
      absent.push_back(member);
    }
  }
  return absent;
}

/// The first rank to time out, or else any that waits.
std::optional<int> first_waiter(const FlightRecords& records) {
  std::optional<std::tuple<bool, bool, int64_t, int>> first;
  for (const auto& [number, rank] : records.ranks) {
    const Entry* open = open_entry(rank);
    if (open == nullptr) continue;
    const std::tuple key(rank.ending != Ending::timed_out, open->state != State::awaited,
                         open->began, number);
    if (!first || key < *first) first = key;
  }
  return first ? std::optional(std::get<int>(*first)) : std::nullopt;
}

bool is_blocked(const FlightRecords& records, int number) {
  const auto rank = records.ranks.find(number);
  const Entry* open = rank == records.ranks.end() ? nullptr : open_entry(rank->second);
  return open != nullptr &&
         (open->state == State::awaited || rank->second.ending == Ending::timed_out);
}

/// A member that has started `entry` behind an earlier collective, in which it is still stuck.
std::optional<int> held_back(const FlightRecords& records, const Entry& entry) {
  const auto is_same = [&](const Entry& other) {
    return other.queue == entry.queue && other.sequence == entry.sequence;
  };
  for (const auto& [number, rank] : records.ranks) {
    const auto own = std::ranges::find_if(rank.entries, is_same);
    if (own != rank.entries.end() && own->state != State::done && open_entry(rank) < &*own) {
      return number;
    }
  }
  return std::nullopt;
}

/// Only a whole record shows that a rank has not arrived.
std::string never_arrived(const FlightRecords& records, const std::vector<int>& absent,
                          const Entry& entry, Evidence evidence) {
  std::vector<int> known;
  std::vector<int> silent;
  std::vector<int> cut;
  for (const int number : absent) {
    const auto rank = records.ranks.find(number);
    if (rank == records.ranks.end()) {
      silent.push_back(number);
    } else {
      const bool may_have =
          rank->second.is_cut_short && !rank->second.started.contains(entry.queue);
      (may_have ? cut : known).push_back(number);
    }
  }
  if (known.empty() && silent.empty()) {
    return text("{} left too little of a record to tell who is missing from {}", name_ranks(cut),
                records.describe(entry));
  }
  if (known.empty()) {
    return text("{} {} while awaited in {}: stopped, killed or cut off", name_ranks(silent),
                describe_silence(evidence), records.describe(entry));
  }
  const Rank& rank = records.ranks.at(known[0]);
  return text(
      "{} never arrived at {}: {} {} {}{}", name_ranks(known), records.describe(entry),
      known.size() == 1 ? "it" : text("rank {}", known[0]),
      rank.ending == Ending::returned ? "returned" : "was busy elsewhere",
      describe_position(records, rank),
      silent.empty() ? "" : text("; {} {}", name_ranks(silent), describe_silence(evidence)));
}

std::string circle(const FlightRecords& records, const std::vector<int>& ranks) {
  constexpr size_t kMostLinks = 4;
  std::vector<std::string> links;
  for (size_t i = 0; i < std::min(ranks.size(), kMostLinks); ++i) {
    links.push_back(text("rank {} for rank {} in {}", ranks[i], ranks[(i + 1) % ranks.size()],
                         records.describe(*open_entry(records.ranks.at(ranks[i])))));
  }
  return text("{} wait for each other: {}{}", name_ranks(ranks), join(links, ", and "),
              ranks.size() > kMostLinks ? ", ..." : "");
}

std::string unfinished(const FlightRecords& records, const Entry& entry) {
  std::pair<int64_t, int> latest(entry.began, -1);
  for (const auto& [number, rank] : records.ranks) {
    for (const Entry& other : rank.entries) {
      if (other.queue != entry.queue || other.sequence != entry.sequence) continue;
      latest = std::max(latest, {other.began, number});
    }
  }
  const double late = static_cast<double>(latest.first - entry.began) / 1e9;
  if (late > 0.5) {
    return text("rank {} came {:.1f} s late to {}", latest.second, late, records.describe(entry));
  }
  return text(
      "{} did not finish, though all its members started it: a process was stopped or a "
      "link is down",
      records.describe(entry));
}

}  // namespace

std::optional<std::string> find_absence(const FlightRecords& records, Evidence evidence) {
  const std::optional<int> start = first_waiter(records);
  if (!start) return std::nullopt;
  std::vector<int> chain = {*start};
  while (true) {
    const Entry& entry = *open_entry(records.ranks.at(chain.back()));
    const std::vector<int> absent = absent_from(records, entry);
    if (absent.empty()) {
      const std::optional<int> late = held_back(records, entry);
      if (!late || std::ranges::count(chain, *late) > 0) return unfinished(records, entry);
      chain.push_back(*late);
      continue;
    }
    std::vector<int> roots;
    std::ranges::copy_if(absent, std::back_inserter(roots),
                         [&](int rank) { return !is_blocked(records, rank); });
    if (!roots.empty()) {
      const Entry& first = *open_entry(records.ranks.at(*start));
      std::vector<int> kept = absent_from(records, first);
      if (kept.empty()) kept = {chain[1]};
      return never_arrived(records, roots, entry, evidence) +
             (chain.size() == 1
                  ? ""
                  : text("; that keeps {} from {}", name_ranks(kept), records.describe(first)));
    }
    const auto again = std::ranges::find(chain, absent[0]);
    if (again != chain.end()) return circle(records, {again, chain.end()});
    chain.push_back(absent[0]);
  }
}

std::optional<std::string> find_unmet_message(const FlightRecords& records) {
  for (const auto& [number, rank] : records.ranks) {
    for (const Entry& entry : rank.entries) {
      if (!entry.description.is_pairwise()) continue;
      for (const int absent : absent_from(records, entry)) {
        const auto other = records.ranks.find(absent);
        if (other == records.ranks.end() || other->second.ending != Ending::returned) continue;
        return text("rank {} returned without meeting the {} of rank {}", absent,
                    records.describe(entry), number);
      }
    }
  }
  return std::nullopt;
}

}  // namespace tessera::detail
