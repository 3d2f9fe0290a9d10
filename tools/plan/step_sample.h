#pragma once

#include <string>
#include <vector>

#include "tools/plan/planning.h"

namespace tessera::tools {

/// What a rank does from the time that it enters a part of the model until it enters the next.
struct Segment {
  double seconds = 0;
  double waiting_seconds = 0;
  /// Of its collectives, hidden or not.
  double communication_seconds = 0;
  /// Of the products with weights.
  double product_seconds = 0;
  /// How much more memory is held at its end, and at its fullest.
  int64_t added_bytes = 0;
  int64_t peak_bytes = 0;

  /// Appends what comes after it.
  Segment& operator+=(const Segment& next);
};

/// A dry run of a few blocks and micro-batches, on the ranks of one stage. Blocks are alike, and so
/// are micro-batches, apart from the first and the last few. So the run stands for any number of
/// either, and for any division into stages.
class StepSample {
 public:
  StepSample(const PlannedJob& job, const Candidate& candidate);

  /// The first micro-batch gathers weights and makes room for gradients, and the last reduces
  /// those.
  enum class Turn : uint8_t { first, middle, last };

  /// Of a module of the whole model that a stage plan names.
  Segment forward(const std::string& module, Turn turn) const;
  Segment backward(const std::string& module, Turn turn) const;

  /// The memory before the first micro-batch, and all after the last: clipping and the optimizer.
  /// Both are for so many weights.
  int64_t resident_bytes(int64_t weights) const;
  Segment update(int64_t weights) const;

 private:
  class Recorder;

  size_t part_for(const std::string& module) const;
  size_t pass_for(Turn turn) const;

  /// The prefix of the blocks' names, and for each block of the model the one that stands for it.
  std::string blocks_;
  std::vector<int64_t> stand_ins_;
  /// The sampled model's modules, in the order of the forward pass.
  std::vector<std::string> parts_;
  /// By micro-batch, and then by part.
  std::vector<std::vector<Segment>> forwards_;
  std::vector<std::vector<Segment>> backwards_;
  int64_t weights_ = 0;
  int64_t resident_bytes_ = 0;
  Segment update_;
};

}  // namespace tessera::tools
