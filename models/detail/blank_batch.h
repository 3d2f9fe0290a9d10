#pragma once

#include "tessera/models/training.h"

namespace tessera::detail {

/// A batch without values, for a dry run.
inline Batch blank_batch(int64_t rows, int64_t length) {
  return models::next_token_batch(
      Tensor::empty({}, DType::int64, Device::meta).expand({rows, length + 1}));
}

}  // namespace tessera::detail
