// The schedules of GPipe (Huang et al. 2019), Megatron-LM (Narayanan et al. 2021) and Zero Bubble
// (Qi et al. 2023), for any number of micro-batches.

#include <algorithm>

#include "tessera/base/detail/format.h"
#include "tessera/pipeline/schedule.h"

namespace tessera::nn {
namespace {

using Actions = std::vector<PipelineAction>;
using enum PipelineAction::Kind;

struct PipelineSize {
  int ranks;
  int micro_batches;
  int stages_per_rank;

  void check() const {
    if (std::min({ranks, micro_batches, stages_per_rank}) < 1 ||
        static_cast<double>(ranks) * micro_batches * stages_per_rank > kMaxPipelineForwards) {
      detail::fail(
          "PipelineSchedule: {} ranks, {} micro-batches and {} stages for each rank; give 1 or "
          "more of each, and at most {} as their product",
          ranks, micro_batches, stages_per_rank, kMaxPipelineForwards);
    }
  }
};

/// A rank's forwards or backwards. The micro-batches come in so many `groups`, the larger first,
/// and a group goes through all of the rank's stages before the next one starts.
Actions in_groups(const PipelineSize& size, int rank, int groups, PipelineAction::Kind kind) {
  Actions actions;
  for (int group = 0, first = 0; group < groups; ++group) {
    const int count = size.micro_batches / groups + (group < size.micro_batches % groups ? 1 : 0);
    for (int turn = 0; turn < size.stages_per_rank; ++turn) {
      const int own = kind == forward ? turn : size.stages_per_rank - 1 - turn;
      for (int i = first; i < first + count; ++i)
        actions.push_back({kind, own * size.ranks + rank, i});
    }
    first += count;
  }
  return actions;
}

/// After some forwards, a rank takes one forward and one backward in turn. On 3 ranks, with 4
/// micro-batches and with the weights' gradients put off by the rank's number:
///
///   rank 0   F0 F1 F2 I0 W0 F3 I1 W1 I2 W2 I3 W3
///   rank 1   F0 F1 I0 F2 I1 W0 F3 I2 W1 I3 W2 W3
///   rank 2   F0 I0 F1 I1 F2 I2 W0 F3 I3 W1 W2 W3
Actions alternating(const PipelineSize& size, int rank, bool splits_backward) {
  // A group needs a micro-batch for each rank, or the first rank would wait for the last.
  const int groups = std::max(size.micro_batches / size.ranks, 1);
  const Actions forwards = in_groups(size, rank, groups, forward);
  const Actions backwards =
      in_groups(size, rank, groups, splits_backward ? input_gradient : backward);
  const int largest_group = (size.micro_batches + groups - 1) / groups;
  const int later_ranks = size.ranks - 1 - rank;
  const int total = static_cast<int>(forwards.size());
  const int ahead =
      std::min(total, size.stages_per_rank == 1
                          ? later_ranks
                          : 2 * later_ranks + (size.stages_per_rank - 1) * largest_group);
  Actions actions(forwards.begin(), forwards.begin() + ahead);
  for (int i = 0; i < total + rank; ++i) {
    if (ahead + i < total) actions.push_back(forwards[ahead + i]);
    if (i < total) actions.push_back(backwards[i]);
    if (splits_backward && i >= rank) {
      actions.push_back(
          {weight_gradient, backwards[i - rank].stage, backwards[i - rank].micro_batch});
    }
  }
  return actions;
}

PipelineSchedule for_each_rank(const PipelineSize& size,
                               const std::function<Actions(int)>& actions) {
  size.check();
  std::vector<Actions> by_rank(size.ranks);
  for (int rank = 0; rank < size.ranks; ++rank) by_rank[rank] = actions(rank);
  return PipelineSchedule(std::move(by_rank));
}

}  // namespace

PipelineSchedule PipelineSchedule::gpipe(int ranks, int micro_batches, int stages_per_rank) {
  const PipelineSize size{ranks, micro_batches, stages_per_rank};
  return for_each_rank(size, [&](int rank) {
    Actions actions = in_groups(size, rank, 1, forward);
    for (const PipelineAction& action : in_groups(size, rank, 1, backward))
      actions.push_back(action);
    return actions;
  });
}

PipelineSchedule PipelineSchedule::one_f_one_b(int ranks, int micro_batches) {
  return interleaved(ranks, micro_batches, 1);
}

PipelineSchedule PipelineSchedule::interleaved(int ranks, int micro_batches, int stages_per_rank) {
  const PipelineSize size{ranks, micro_batches, stages_per_rank};
  return for_each_rank(size, [&](int rank) { return alternating(size, rank, false); });
}

PipelineSchedule PipelineSchedule::zero_bubble(int ranks, int micro_batches, int stages_per_rank) {
  const PipelineSize size{ranks, micro_batches, stages_per_rank};
  return for_each_rank(size, [&](int rank) { return alternating(size, rank, true); });
}

PipelineSchedule PipelineSchedule::named(std::string_view name, int ranks, int micro_batches,
                                         int stages_per_rank) {
  if (name == "gpipe") return gpipe(ranks, micro_batches, stages_per_rank);
  if (name == "zero-bubble") return zero_bubble(ranks, micro_batches, stages_per_rank);
  if (name == "1f1b" || name == "interleaved")
    return interleaved(ranks, micro_batches, stages_per_rank);
  detail::fail("there is no schedule \"{}\"; use gpipe, 1f1b, interleaved or zero-bubble", name);
}

}  // namespace tessera::nn
