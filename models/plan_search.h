#pragma once

#include "tessera/models/training.h"
#include "tessera/search/find_plan.h"

namespace tessera::models {

/// `search::find_plan` for the steps that a `Trainer` with these options takes on batches like
/// `batch`, whose tensors may be on `meta`. It sets the optimizer of `options`.
search::Plan find_plan(const Decoder& model, const Batch& batch, const DeviceMesh& mesh,
                       const TrainerOptions& training = {}, search::Options options = {});
search::Plan find_plan(const Decoder& model, const Batch& batch, const World& world,
                       const TrainerOptions& training = {}, search::Options options = {});

}  // namespace tessera::models
