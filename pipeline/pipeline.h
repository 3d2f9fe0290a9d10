#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "tessera/nn/module.h"
#include "tessera/pipeline/schedule.h"

namespace tessera::nn {

/// Some consecutive rows of a batch.
struct MicroBatch {
  int index;
  int64_t first_row;
  int64_t rows;

  /// Those rows of a tensor that has the whole batch along dim 0. A `DTensor`'s are spread over
  /// the ranks again, by its placements.
  Tensor of(const Tensor& batch) const;
  DTensor of(const DTensor& batch) const;
};

/// A micro-batch's term of the batch's loss. For a mean, divide its sum by the whole batch's count.
using MicroBatchLoss = std::function<DTensor(const MicroBatch&)>;

struct PipelineOptions {
  /// Whether fully sharded weights are gathered, and their gradients reduced, for each micro-batch
  /// and not once. That saves memory and costs traffic. By default only a model without stages
  /// does.
  std::optional<bool> regather = {};
};

/// Adds the gradients of the sum of all micro-batches' losses to the parameters of `model`, and
/// returns that sum on the whole mesh. Under `NoGrad` only the forwards run. The micro-batches
/// divide the batch's `rows` evenly, and one without rows counts like any other. A model without
/// stages takes a schedule for one rank.
///
/// Every rank calls `loss` for each micro-batch, once to learn the shapes and once for each of its
/// stages, and passes through the other stages on `meta`. So the function must do the same each
/// time, read no value that a stage computes, and change nothing but its modules' buffers. Random
/// numbers are those of the whole batch, if the rows are outermost in what is drawn.
DTensor run_pipeline(const Module& model, const PipelineSchedule& schedule, int64_t rows,
                     const MicroBatchLoss& loss, const PipelineOptions& options = {});
/// With the number of rows of each micro-batch.
DTensor run_pipeline(const Module& model, const PipelineSchedule& schedule,
                     const std::vector<int64_t>& rows, const MicroBatchLoss& loss,
                     const PipelineOptions& options = {});

}  // namespace tessera::nn
