#pragma once

#include "tests/support/pipelines.h"

namespace tessera::testing {

/// Five experts and a shared one in two of three layers, with dropout and both losses of the
/// routers.
inline models::DecoderConfig five_experts() {
  models::DecoderConfig config = seven_layers();
  config.layers = 3;
  config.model_type = "qwen2_moe";
  config.experts = {.count = 5,
                    .top_k = 2,
                    .hidden = 7,
                    .shared_hidden = 3,
                    .dense_layers = {1},
                    .balance_loss = 0.2,
                    .z_loss = 0.05,
                    .pools_layers = false};
  return config;
}

}  // namespace tessera::testing
