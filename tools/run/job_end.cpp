#include "tools/run/job_end.h"

#include <algorithm>
#include <csignal>

#include "tessera/base/detail/format.h"
#include "tessera/collectives/flight/diagnosis.h"
#include "tessera/collectives/flight/rank_state.h"
#include "tessera/collectives/flight/record_folder.h"
#include "tessera/launch/stop_requests.h"

namespace tessera::run {
namespace {

using detail::FlightRecords;
using detail::text;
using detail::flight::Ending;
using Kind = JobEnd::Kind;
using Rank = FlightRecords::Rank;
using NumberedRank = std::pair<const int, Rank>;

/// Launchers give 128 + N when the signal N has ended a rank.
bool is_status_of_kill(int status) { return status == 128 + SIGKILL || status == 128 + SIGTERM; }

JobEnd without_records(int status) {
  if (is_status_of_kill(status)) {
    return {Kind::killed, status,
            text("{} ended it before any rank had begun", detail::describe_signal(status - 128))};
  }
  // By custom these mean wrong arguments, and a program that cannot be run or found.
  const bool is_refusal = status == 2 || status == 64 || status == 126 || status == 127;
  JobEnd end{is_refusal ? Kind::refused : Kind::not_started, status,
             "no rank left a flight record"};
  // Open MPI gives these for a program that it cannot find, but so does a crash at the start.
  if (status == 132 || status == 134) end.place = "to start its program";
  return end;
}

bool has_ended_by_itself(const Rank& rank) {
  return rank.ending == Ending::failed || rank.ending == Ending::timed_out ||
         rank.ending == Ending::exited ||
         (rank.ending == Ending::signalled && rank.signal != SIGTERM && rank.signal != SIGINT);
}

const NumberedRank* first_to_fail(const FlightRecords& records) {
  const NumberedRank* first = nullptr;
  for (const NumberedRank& each : records.ranks) {
    if (has_ended_by_itself(each.second) && (!first || each.second.ended < first->second.ended)) {
      first = &each;
    }
  }
  return first;
}

/// A program that takes stop requests says when it comes to its first step. Of any other, only an
/// error before its first collective is known to be about its input.
bool has_begun_work(const NumberedRank& each) {
  const Rank& rank = each.second;
  return rank.progress.takes_stop_requests != 0 ? rank.progress.steps >= 0 : !rank.entries.empty();
}

std::string place_of(const Rank& rank) {
  if (rank.progress.steps >= 0) return text("at step {}", rank.progress.steps + 1);
  return text("after {} collectives", rank.collectives_in_step);
}

JobEnd examine_records(const FlightRecords& records, int status) {
  JobEnd end{Kind::failed, status, find_cause(records, detail::Evidence::files)};
  std::vector<const NumberedRank*> silent;
  for (const NumberedRank& each : records.ranks) {
    if (each.second.is_silent()) silent.push_back(&each);
    end.steps = std::max(end.steps, each.second.progress.steps);
  }
  end.has_begun = std::ranges::any_of(records.ranks, has_begun_work);
  if (const NumberedRank* first = first_to_fail(records); first && status != 128 + SIGKILL) {
    const Rank& rank = first->second;
    end.steps = rank.progress.steps;
    end.place = place_of(rank);
    if (rank.ending == Ending::failed && !end.has_begun && silent.empty()) end.kind = Kind::refused;
    return end;
  }
  const auto has_returned = [](const NumberedRank& each) {
    return each.second.ending == Ending::returned;
  };
  if (std::ranges::all_of(records.ranks, has_returned)) {
    end.cause = "all ranks had returned from their program";
    if (!is_status_of_kill(status)) end.place = "after its end";
    // A launcher may answer the first rank's status 75 by killing the others.
    if (records.ranks.begin()->second.progress.has_agreed_to_stop != 0) end.kind = Kind::stopped;
    return end;
  }
  end.kind = Kind::killed;
  if (silent.empty()) return end;
  const auto& [number, victim] = *silent.front();
  // Simulated ranks die together.
  const bool is_one_process = std::ranges::all_of(silent, [&](const NumberedRank* each) {
    return each->second.process == silent[0]->second.process;
  });
  if (silent.size() > 1 && silent.size() == records.ranks.size()) {
    end.cause =
        is_one_process
            ? text("{}, which had all ranks, was killed", victim.process)
            : "no rank recorded its end, as when the launcher dies or kills them all; " + end.cause;
  }
  // Kills at random may well meet one step twice. A lack of memory also meets the same rank and
  // the same place in the step.
  if (is_one_process && end.has_begun) {
    end.steps = victim.progress.steps;
    end.place = text("{}, on rank {}", place_of(victim), number);
    if (end.steps >= 0)
      end.place += text(" after {} of its collectives", victim.collectives_in_step);
  }
  return end;
}

}  // namespace

JobRecords::JobRecords(std::string folder) : folder_(std::move(folder)) {
  if (const auto newest = detail::newest_record(folder_)) earlier_job_ = newest->job;
}

bool JobRecords::exist() const {
  const auto newest = detail::newest_record(folder_);
  return newest && newest->job != earlier_job_;
}

bool JobRecords::takes_stop_requests() const {
  const auto newest = detail::newest_record(folder_);
  return newest && newest->job != earlier_job_ && newest->progress.takes_stop_requests != 0;
}

JobEnd JobRecords::examine(int status) const {
  if (status == preemption::kStoppedStatus) return {Kind::stopped, status};
  if (!exist()) return without_records(status);
  std::vector<std::string> notes;
  try {
    return examine_records(detail::read_record_folder(folder_, notes), status);
  } catch (const Error& error) {
    return {Kind::failed, status, error.what()};
  }
}

}  // namespace tessera::run
