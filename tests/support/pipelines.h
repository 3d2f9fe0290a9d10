#pragma once

#include "tessera/models/plans.h"
#include "tessera/models/training.h"
#include "tessera/ops/random.h"

namespace tessera::testing {

constexpr const char* kScheduleNames[] = {"gpipe", "1f1b", "interleaved", "zero-bubble"};

/// Seven layers with dropout and tied weights, and sizes that divide by nothing.
inline models::DecoderConfig seven_layers() {
  return {.vocabulary = 37,
          .layers = 7,
          .width = 10,
          .hidden = 13,
          .heads = 3,
          .kv_heads = 3,
          .depth = 4,
          .tied = true,
          .dropout = 0.1};
}

/// Seven rows, whose numbers of ignored labels differ. One has no label at all.
inline Batch seven_rows(int64_t step) {
  std::vector<int64_t> tokens;
  std::vector<int64_t> labels;
  for (int64_t i = 0; i < 35; ++i) {
    tokens.push_back((i * 5 + step) % 37);
    labels.push_back(i < 6 || i % 7 == step % 7 ? models::kNoLabel : (tokens.back() + 5) % 37);
  }
  return {.tokens = Tensor::from(tokens, {7, 5}), .labels = Tensor::from(labels, {7, 5})};
}

struct StagedTraining {
  std::string schedule = "1f1b";
  int64_t micro_batches = 1;
  int steps = 20;
  models::ShardOptions sharding = {.stages_per_rank = schedule == "interleaved" ? 2 : 1};
  nn::PipelineOptions pipeline = {};
  models::DecoderConfig config = seven_layers();

  /// Of steps with clipping.
  Tensor losses(const DeviceMesh& mesh) const {
    const models::Decoder model(config);
    models::shard(model, mesh, sharding);
    manual_seed(7);
    nn::initialize(model, mesh);
    models::Trainer trainer(model, {3e-3, 0.5, micro_batches, schedule, pipeline});
    std::vector<double> all;
    for (int step = 1; step <= steps; ++step)
      all.push_back(trainer.step(seven_rows(step)).item<double>());
    return Tensor::from(all);
  }
};

}  // namespace tessera::testing
