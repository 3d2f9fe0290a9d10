#include "tessera/pipeline/pipeline.h"

#include "tessera/base/detail/format.h"
#include "tessera/dtensor/detail/stages.h"
#include "tessera/ops/slicing.h"
#include "tessera/pipeline/detail/executor.h"

namespace tessera::nn {
namespace {

void check_has_rows(const MicroBatch& part, const Shape& shape) {
  if (!shape.empty() && part.first_row + part.rows <= shape[0]) return;
  detail::fail(
      "MicroBatch: number {} has {} rows from row {}, but the tensor has the shape {}; pass the "
      "whole batch, with its rows along dim 0",
      part.index, part.rows, part.first_row, shape);
}

}  // namespace

Tensor MicroBatch::of(const Tensor& batch) const {
  check_has_rows(*this, batch.shape());
  return batch.narrow(0, first_row, rows);
}

DTensor MicroBatch::of(const DTensor& batch) const {
  check_has_rows(*this, batch.shape());
  Placements placements = batch.placements();
  for (Placement& placement : placements) {
    const Shard* shard = placement.shard();
    // Sizes that were given for the whole batch's rows would not fit.
    if (shard && detail::wrap_dim("MicroBatch", shard->dim, batch.ndim()) == 0)
      placement = Shard(0);
  }
  return narrow(batch, 0, first_row, rows).redistribute(placements);
}

DTensor run_pipeline(const Module& model, const PipelineSchedule& schedule, int64_t rows,
                     const MicroBatchLoss& loss, const PipelineOptions& options) {
  if (rows < 0) detail::fail("run_pipeline: the batch has {} rows; give 0 or more", rows);
  const int count = schedule.micro_batches();
  std::vector<int64_t> sizes(count, rows / count);
  for (int i = 0; i < rows % count; ++i) ++sizes[i];
  return run_pipeline(model, schedule, sizes, loss, options);
}

DTensor run_pipeline(const Module& model, const PipelineSchedule& schedule,
                     const std::vector<int64_t>& rows, const MicroBatchLoss& loss,
                     const PipelineOptions& options) {
  if (std::ssize(rows) != schedule.micro_batches() || std::ranges::min(rows) < 0) {
    detail::fail(
        "run_pipeline: the schedule has {} micro-batches, but the rows are ({}); give 0 or more "
        "for each",
        schedule.micro_batches(), detail::join(rows));
  }
  if (!loss) detail::fail("run_pipeline: the function is empty; give one that returns the loss");
  if (detail::Staging::current().running) {
    detail::fail("run_pipeline: it is called inside another; call the model directly there");
  }
  std::vector<MicroBatch> parts;
  parts.reserve(rows.size());
  int64_t first = 0;
  for (const int64_t count : rows) {
    parts.push_back({static_cast<int>(parts.size()), std::exchange(first, first + count), count});
  }
  return detail::execute(model, schedule, parts, loss, options);
}

}  // namespace tessera::nn
