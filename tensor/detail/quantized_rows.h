#pragma once

#include "tessera/tensor/tensor.h"

namespace tessera::detail {

/// So many consecutive elements of a row share a scale.
constexpr int64_t kQuantizedGroup = 32;
/// The code of zero.
constexpr int kZeroCode = 128;

/// Some consecutive columns of a matrix, from the column `first` on. The element in column j is
/// (code - kZeroCode) * scales[row, j / kQuantizedGroup].
struct QuantizedRows {
  /// uint8 [n, k], with stride 1 in the last dim.
  Tensor codes;
  /// Contiguous bfloat16, for all columns of the matrix.
  Tensor scales;
  int64_t first;
};

}  // namespace tessera::detail
