#pragma once

#include "tessera/models/plans.h"
#include "tessera/models/training.h"
#include "tessera/ops/random.h"

namespace tessera::testing {

inline models::DecoderConfig gpt2_config(int64_t vocabulary, int64_t context, int64_t layers,
                                         int64_t width, int64_t heads) {
  return {.vocabulary = vocabulary,
          .layers = layers,
          .width = width,
          .hidden = 4 * width,
          .heads = heads,
          .model_type = "gpt2",
          .context = context,
          .activation = models::Activation::gelu_tanh,
          .tied = true,
          .attention_bias = true,
          .mlp_bias = true};
}

struct StepOptions {
  double lr = 1e-3;
  double clip = 0;
  bool sequence_parallel = false;
  bool bfloat16 = false;
  int64_t micro_batches = 1;
};

/// Shards `model`, gives it random weights, and returns its trainer.
inline models::Trainer start_training(const models::Decoder& model, const DeviceMesh& mesh,
                                      const StepOptions& options, uint64_t seed) {
  models::shard(model, mesh, {options.sequence_parallel, options.bfloat16});
  manual_seed(seed);
  nn::initialize(model, mesh);
  return models::Trainer(model, {options.lr, options.clip, options.micro_batches});
}

}  // namespace tessera::testing
