// Looks for causes from the surest to the vaguest: ranks that called different things, a rank that
// ended by itself, and last the rank at the end of the chain of waits.

#include "tessera/collectives/flight/diagnosis.h"

#include <algorithm>
#include <optional>

#include "tessera/collectives/detail/rank_list.h"
#include "tessera/collectives/flight/rank_state.h"
#include "tessera/collectives/flight/waits.h"

namespace tessera::detail {
namespace {

using flight::Ending;
using Entry = FlightRecords::Entry;
using Rank = FlightRecords::Rank;
using Place = std::pair<uint64_t, uint64_t>;
using Finding = std::optional<std::string>;

/// Whether SIGINT or SIGTERM ended it, as they do a job that hangs for some other cause.
bool was_asked_to_end(const Rank& rank) {
  return rank.ending == Ending::signalled && (rank.signal == 2 || rank.signal == 15);
}

class FaultAnalysis {
 public:
  FaultAnalysis(const FlightRecords& records, Evidence evidence)
      : records_(records), evidence_(evidence) {
    for (int rank = 0; rank < records.world_size; ++rank) {
      if (!records.ranks.contains(rank)) missing_.push_back(rank);
    }
  }

  std::string find() const {
    for (const auto look :
         {&FaultAnalysis::disagreement, &FaultAnalysis::own_ending, &FaultAnalysis::killed,
          &FaultAnalysis::absence, &FaultAnalysis::termination, &FaultAnalysis::unmet,
          &FaultAnalysis::timeout}) {
      if (const Finding found = (this->*look)()) return *found;
    }
    if (missing_.empty()) return "no rank diverged, and no collective is open";
    return text("{} {}, and the others have no collective open", name_ranks(missing_),
                describe_silence(evidence_));
  }

 private:
  /// Ranks that made the same call.
  struct CallVariant {
    const Entry* entry;
    std::vector<int> ranks;
  };

  Finding absence() const { return find_absence(records_, evidence_); }
  Finding unmet() const { return find_unmet_message(records_); }

  Finding disagreement() const {
    std::map<Place, std::vector<CallVariant>> places;
    for (const auto& [number, rank] : records_.ranks) {
      for (const Entry& entry : rank.entries) {
        std::vector<CallVariant>& variants = places[{entry.queue, entry.sequence}];
        const auto agrees = [&](const CallVariant& variant) {
          return agree(variant.entry->description, entry.description);
        };
        const auto variant = std::ranges::find_if(variants, agrees);
        (variant == variants.end() ? variants.emplace_back(CallVariant{&entry, {}}) : *variant)
            .ranks.push_back(number);
      }
    }
    std::vector<CallVariant> first;
    for (const auto& [place, variants] : places) {
      if (variants.size() > 1 &&
          (first.empty() || variants[0].entry->began < first[0].entry->began)) {
        first = variants;
      }
    }
    if (first.empty()) return std::nullopt;
    std::ranges::stable_sort(first, [](const CallVariant& a, const CallVariant& b) {
      return a.ranks.size() < b.ranks.size();
    });
    const CallVariant& few = first.front();
    const CallVariant& many = first.back();
    const std::string theirs = to_string(few.entry->description);
    const std::string others = to_string(many.entry->description);
    const std::string_view nuance = theirs == others ? " with other counts, layouts or seeds" : "";
    const std::string place = records_.describe_place(*few.entry);
    if (few.ranks.size() == many.ranks.size()) {
      return text("ranks disagree at {}: {} came to {}, but {} to {}{}", place,
                  name_ranks(few.ranks), theirs, name_ranks(many.ranks), others, nuance);
    }
    return text("{} diverged at {}: {} came to {}{}, and {} to {}", name_ranks(few.ranks), place,
                few.ranks.size() == 1 ? "it" : "they", theirs, nuance, name_ranks(many.ranks),
                others);
  }

  /// Of the ranks that `matches` picks, the one that ended first.
  template <class Matches>
  Finding first_to_end(const Matches& matches) const {
    const std::pair<const int, Rank>* first = nullptr;
    for (const auto& each : records_.ranks) {
      if (matches(each.second) && (!first || each.second.ended < first->second.ended)) {
        first = &each;
      }
    }
    if (!first) return std::nullopt;
    // A signal that came to no simulated rank's own thread is in the records of them all.
    std::vector<int> struck;
    for (const auto& [number, rank] : records_.ranks) {
      if (rank.ending == Ending::signalled && rank.process == first->second.process) {
        struck.push_back(number);
      }
    }
    if (first->second.ending == Ending::signalled && struck.size() > 1) {
      return text("the process of {} was ended by {}", name_ranks(struck),
                  describe_signal(first->second.signal));
    }
    return text("rank {} {}", first->first, describe_state(records_, first->second));
  }

  Finding own_ending() const {
    return first_to_end([](const Rank& rank) {
      return rank.ending == Ending::failed || rank.ending == Ending::exited ||
             (rank.ending == Ending::signalled && !was_asked_to_end(rank));
    });
  }

  Finding termination() const {
    return first_to_end([](const Rank& rank) { return rank.ending == Ending::signalled; });
  }

  /// The rank's own words, where its entries are lost.
  Finding timeout() const {
    for (const auto& [number, rank] : records_.ranks) {
      if (rank.ending != Ending::timed_out) continue;
      return rank.cause.empty() ? text("rank {} timed out", number) : rank.cause;
    }
    return std::nullopt;
  }

  /// A launcher answers the death of one process by terminating the others.
  Finding killed() const {
    if (evidence_ != Evidence::files) return std::nullopt;
    std::vector<int> silent = missing_;
    bool any_terminated = false;
    for (const auto& [number, rank] : records_.ranks) {
      if (rank.ending == Ending::timed_out || rank.ending == Ending::stopped) return std::nullopt;
      if (rank.is_silent()) silent.push_back(number);
      any_terminated = any_terminated || rank.ending == Ending::signalled || rank.was_told_to_end();
    }
    if (!any_terminated) return std::nullopt;
    if (silent.empty()) return terminated_alone();
    std::ranges::sort(silent);
    const auto known = records_.ranks.find(silent[0]);
    if (silent.size() == 1 && known != records_.ranks.end()) {
      return text("rank {} was killed without warning {}, and the others were terminated",
                  silent[0], describe_position(records_, known->second));
    }
    // MPICH's launcher answers with SIGKILL, so there the one that was terminated came first.
    if (silent.size() > 1 && std::ssize(silent) + 1 == records_.world_size) {
      return text("{}, and {} left no {}, as after a SIGKILL", termination().value_or(""),
                  name_ranks(silent), silent == missing_ ? "record" : "ending");
    }
    return text("{} left no {}, as after a SIGKILL, and the others were terminated",
                name_ranks(silent), silent == missing_ ? "record" : "ending");
  }

  /// A launcher signals all ranks at once, so one that is well ahead had a signal of its own.
  Finding terminated_alone() const {
    constexpr int64_t kLead = 500'000'000;
    std::vector<int64_t> times;
    times.reserve(records_.ranks.size());
    for (const auto& [number, rank] : records_.ranks) times.push_back(rank.ended);
    std::ranges::sort(times);
    return times.size() > 1 && times[1] - times[0] > kLead ? termination() : std::nullopt;
  }

  const FlightRecords& records_;
  Evidence evidence_;
  std::vector<int> missing_;
};

}  // namespace

std::string find_cause(const FlightRecords& records, Evidence evidence) {
  return FaultAnalysis(records, evidence).find();
}

}  // namespace tessera::detail
