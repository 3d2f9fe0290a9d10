// Checking a schedule, and timing it.

#include "tessera/pipeline/schedule.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>

#include "tessera/base/detail/format.h"
#include "tessera/base/shape.h"

namespace tessera::nn {
namespace {

using detail::fail;
using ActionKind = PipelineAction::Kind;

/// Runs the ranks' lists side by side. A forward waits for that of the stage before, a backward or
/// input gradient for its own forward and for the stage after, and a weight gradient for its input
/// gradient. Sending never makes a rank wait, so a schedule that ends here ends when it runs.
class Timer {
 public:
  Timer(const PipelineSchedule& schedule, const PipelineSchedule::Duration& duration,
        double transfer)
      : schedule_(schedule),
        duration_(duration),
        transfer_(transfer),
        ends_(size_t{2} * schedule.stages() * schedule.micro_batches(), kNotYet) {
    timeline_.by_rank.resize(schedule.ranks());
    for (int rank = 0; rank < schedule.ranks(); ++rank) to_try_.push_back(rank);
  }

  PipelineTimeline run() && {
    while (!to_try_.empty()) {
      const int rank = to_try_.back();
      to_try_.pop_back();
      advance(rank);
    }
    for (int rank = 0; rank < schedule_.ranks(); ++rank) {
      if (next_of(rank) != nullptr) refuse_cycle(rank);
    }
    const double all = timeline_.end * schedule_.ranks();
    timeline_.idle_share = all > 0 ? std::max(1 - busy_ / all, 0.0) : 0;
    return std::move(timeline_);
  }

 private:
  static constexpr double kNotYet = -1;

  double& end_of(const PipelineAction& action) {
    const size_t work =
        static_cast<size_t>(action.stage) * schedule_.micro_batches() + action.micro_batch;
    return ends_[2 * work + (action.kind == ActionKind::forward ? 0 : 1)];
  }

  const PipelineAction* next_of(int rank) const {
    const size_t done = timeline_.by_rank[rank].size();
    return done < schedule_.actions(rank).size() ? &schedule_.actions(rank)[done] : nullptr;
  }

  /// A backward that has a later stage implies its own forward, through that stage's.
  std::optional<PipelineAction> awaited_by(const PipelineAction& action) const {
    const auto [kind, stage, micro_batch] = action;
    if (kind == ActionKind::forward) {
      return stage == 0 ? std::nullopt
                        : std::optional(PipelineAction{kind, stage - 1, micro_batch});
    }
    if (kind == ActionKind::weight_gradient)
      return {{ActionKind::input_gradient, stage, micro_batch}};
    if (stage + 1 == schedule_.stages()) return {{ActionKind::forward, stage, micro_batch}};
    return {{kind, stage + 1, micro_batch}};
  }

  void advance(int rank) {
    std::vector<PipelineTimeline::Span>& spans = timeline_.by_rank[rank];
    while (const PipelineAction* action = next_of(rank)) {
      double start = spans.empty() ? 0 : spans.back().end;
      if (const std::optional<PipelineAction> awaited = awaited_by(*action)) {
        if (end_of(*awaited) == kNotYet) return;
        const bool travels = schedule_.rank_of(awaited->stage) != rank;
        start = std::max(start, end_of(*awaited) + (travels ? transfer_ : 0));
      }
      const double taken = duration_                              ? duration_(*action)
                           : action->kind == ActionKind::backward ? 2
                                                                  : 1;
      if (!(taken >= 0) || std::isinf(taken)) {
        fail("timeline: {} takes {}; give a finite time of 0 or more", *action, taken);
      }
      spans.push_back({start, start + taken});
      busy_ += taken;
      timeline_.end = std::max(timeline_.end, start + taken);
      if (action->kind == ActionKind::weight_gradient) continue;
      end_of(*action) = start + taken;
      const int following = action->stage + (action->kind == ActionKind::forward ? 1 : -1);
      if (following >= 0 && following < schedule_.stages())
        to_try_.push_back(schedule_.rank_of(following));
    }
  }

  [[noreturn]] void refuse_cycle(int rank) const {
    const auto awaited_on = [&](int stuck) {
      return awaited_by(*next_of(stuck)).value_or(*next_of(stuck));
    };
    const auto awaited_rank = [&](int stuck) { return schedule_.rank_of(awaited_on(stuck).stage); };
    // Following the waits for so long leads into the cycle.
    for (int step = 0; step < schedule_.ranks(); ++step) rank = awaited_rank(rank);
    std::vector<std::string> waits;
    for (int stuck = rank; waits.empty() || stuck != rank; stuck = awaited_rank(stuck)) {
      waits.push_back(detail::text("rank {} cannot start {} before {}", stuck, *next_of(stuck),
                                   awaited_on(stuck)));
    }
    fail("PipelineSchedule: it has a cycle: {}; move an awaited action earlier in its rank's list",
         detail::join(waits, ", and "));
  }

  const PipelineSchedule& schedule_;
  const PipelineSchedule::Duration& duration_;
  double transfer_;
  /// For each stage and micro-batch: of its forward, and of its backward or input gradient.
  std::vector<double> ends_;
  std::vector<int> to_try_;
  double busy_ = 0;
  PipelineTimeline timeline_;
};

}  // namespace

std::string_view to_string(ActionKind kind) {
  constexpr std::array<std::string_view, 4> kNames = {"forward", "backward", "input gradient",
                                                      "weight gradient"};
  return kNames.at(static_cast<size_t>(kind));
}

std::string to_string(const PipelineAction& action) {
  return detail::text("the {} of stage {} for micro-batch {}", to_string(action.kind), action.stage,
                      action.micro_batch);
}

PipelineSchedule::PipelineSchedule(std::vector<std::vector<PipelineAction>> by_rank)
    : by_rank_(std::move(by_rank)) {
  find_stages();
  check_complete();
  timeline();
}

void PipelineSchedule::find_stages() {
  if (by_rank_.empty()) fail("PipelineSchedule: it has no ranks; give a list of actions for each");
  for (int rank = 0; rank < ranks(); ++rank) {
    if (by_rank_[rank].empty()) {
      fail("PipelineSchedule: rank {} has no actions; give it a stage, which may have no modules",
           rank);
    }
    for (const PipelineAction& action : by_rank_[rank]) {
      const int64_t stage_count = std::max<int64_t>(stages(), int64_t{action.stage} + 1);
      const int64_t batch_count =
          std::max<int64_t>(micro_batches_, int64_t{action.micro_batch} + 1);
      if (action.stage < 0 || action.micro_batch < 0 ||
          stage_count * batch_count > kMaxPipelineForwards) {
        fail(
            "PipelineSchedule: rank {} has {}; count both from 0, with at most {} stages times "
            "micro-batches",
            rank, action, kMaxPipelineForwards);
      }
      micro_batches_ = static_cast<int>(batch_count);
      rank_of_stage_.resize(stage_count, -1);
      const int before = std::exchange(rank_of_stage_[action.stage], rank);
      if (before >= 0 && before != rank) {
        fail("PipelineSchedule: stage {} is on the ranks {} and {}; give all its actions to one",
             action.stage, before, rank);
      }
    }
  }
}

void PipelineSchedule::check_complete() const {
  using Present = std::array<bool, 4>;
  std::vector<Present> present(static_cast<size_t>(stages()) * micro_batches_);
  for (const std::vector<PipelineAction>& list : by_rank_) {
    for (const PipelineAction& action : list) {
      Present& own =
          present[static_cast<size_t>(action.stage) * micro_batches_ + action.micro_batch];
      if (std::exchange(own.at(static_cast<size_t>(action.kind)), true)) {
        fail("PipelineSchedule: {} stands twice; leave one out", action);
      }
    }
  }
  for (int i = 0; i < std::ssize(present); ++i) {
    const auto action = [&](ActionKind kind) {
      return PipelineAction{kind, i / micro_batches_, i % micro_batches_};
    };
    const auto [forward, backward, input, weight] = present[i];
    if (backward && (input || weight)) {
      fail(
          "PipelineSchedule: it has both {} and a part of that; give the backward or its two parts",
          action(ActionKind::backward));
    }
    if (forward && (backward || (input && weight))) continue;
    fail("PipelineSchedule: {} is missing; add it to that stage's rank",
         action(!forward ? ActionKind::forward
                : input  ? ActionKind::weight_gradient
                : weight ? ActionKind::input_gradient
                         : ActionKind::backward));
  }
}

int PipelineSchedule::rank_of(int stage) const {
  return rank_of_stage_[detail::check_index("PipelineSchedule", "stage", stage, stages())];
}

const std::vector<PipelineAction>& PipelineSchedule::actions(int rank) const {
  return by_rank_[detail::check_index("PipelineSchedule", "rank", rank, ranks())];
}

PipelineTimeline PipelineSchedule::timeline(const Duration& duration, double transfer) const {
  if (!(transfer >= 0) || std::isinf(transfer)) {
    fail("timeline: a transfer takes {}; give a finite time of 0 or more", transfer);
  }
  return Timer(*this, duration, transfer).run();
}

int PipelineSchedule::peak_activations(int rank) const {
  int held = 0;
  int peak = 0;
  for (const PipelineAction& action : actions(rank)) {
    if (action.kind != ActionKind::input_gradient)
      held += action.kind == ActionKind::forward ? 1 : -1;
    peak = std::max(peak, held);
  }
  return peak;
}

}  // namespace tessera::nn
