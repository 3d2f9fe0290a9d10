#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace tessera::nn {

/// One stage's work on one micro-batch.
struct PipelineAction {
  enum class Kind : uint8_t {
    forward,
    backward,
    /// Backward in two parts: what the stage before waits for, and what can be put off.
    input_gradient,
    weight_gradient,
  };

  Kind kind;
  int stage;
  int micro_batch;

  bool operator==(const PipelineAction&) const = default;
};

/// "forward", "backward", "input gradient" or "weight gradient"
std::string_view to_string(PipelineAction::Kind kind);
/// "the forward of stage 2 for micro-batch 0"
std::string to_string(const PipelineAction& action);

/// When each action of a schedule runs, if every rank starts one as soon as it can.
struct PipelineTimeline {
  struct Span {
    double start;
    double end;
  };

  /// In the order of the schedule's actions.
  std::vector<std::vector<Span>> by_rank;
  double end = 0;
  /// The share of the time until then that a rank waits, on average.
  double idle_share = 0;
};

/// The most that stages times micro-batches may be.
constexpr int kMaxPipelineForwards = 1 << 22;

/// For each rank along a pipeline's mesh dim, its actions in their order.
class PipelineSchedule {
 public:
  /// Throws unless every stage is on one rank, every rank has one, each stage has a forward and a
  /// backward (or its two parts) for each micro-batch, and no ranks wait for each other in a cycle.
  explicit PipelineSchedule(std::vector<std::vector<PipelineAction>> by_rank);

  // In these, stage `s` is on rank `s % ranks`.

  /// All forwards, and then all backwards.
  static PipelineSchedule gpipe(int ranks, int micro_batches, int stages_per_rank = 1);
  /// One forward, one backward: as fast, and a rank holds at most `ranks` micro-batches.
  static PipelineSchedule one_f_one_b(int ranks, int micro_batches);
  /// The same over several smaller stages on each rank, which divides the idle time by that many.
  static PipelineSchedule interleaved(int ranks, int micro_batches, int stages_per_rank);
  /// ZB-H1: the weights' gradients are put off, and fill time that would be idle.
  static PipelineSchedule zero_bubble(int ranks, int micro_batches, int stages_per_rank = 1);
  /// "gpipe", "1f1b", "interleaved" or "zero-bubble". The second and third are the same schedule.
  static PipelineSchedule named(std::string_view name, int ranks, int micro_batches,
                                int stages_per_rank = 1);

  int ranks() const { return static_cast<int>(by_rank_.size()); }
  int stages() const { return static_cast<int>(rank_of_stage_.size()); }
  int micro_batches() const { return micro_batches_; }
  int rank_of(int stage) const;
  const std::vector<PipelineAction>& actions(int rank) const;

  using Duration = std::function<double(const PipelineAction&)>;
  /// By default a backward takes 2, and any other action 1. A tensor takes `transfer` to reach
  /// another rank.
  PipelineTimeline timeline(const Duration& duration = {}, double transfer = 0) const;
  /// The most forwards whose activations `rank` holds at once. Each lasts until its backward or
  /// its weight gradient.
  int peak_activations(int rank) const;

 private:
  void find_stages();
  void check_complete() const;

  std::vector<std::vector<PipelineAction>> by_rank_;
  std::vector<int> rank_of_stage_;
  int micro_batches_ = 0;
};

}  // namespace tessera::nn
