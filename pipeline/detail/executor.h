#pragma once

#include "tessera/pipeline/pipeline.h"

namespace tessera::detail {

/// Runs the calling rank's actions of `schedule`.
DTensor execute(const nn::Module& model, const nn::PipelineSchedule& schedule,
                const std::vector<nn::MicroBatch>& parts, const nn::MicroBatchLoss& loss,
                const nn::PipelineOptions& options);

}  // namespace tessera::detail
