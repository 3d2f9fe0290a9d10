#pragma once

#include "tessera/models/training.h"
#include "tessera/tessera.h"

#include "tests/support/decoders.h"

namespace tessera::testing {

inline models::DecoderConfig small_llama() {
  return {.vocabulary = 37,
          .layers = 1,
          .width = 12,
          .hidden = 23,
          .heads = 6,
          .kv_heads = 2,
          .tied = true,
          .dropout = 0.1};
}

inline Batch batch_of(int64_t step) {
  std::vector<int64_t> tokens(24);
  for (int64_t i = 0; i < 24; ++i) tokens[i] = (i * 5 + step) % 37;
  return models::next_token_batch(Tensor::from(tokens, {2, 12}));
}

}  // namespace tessera::testing
