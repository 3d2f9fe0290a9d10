#pragma once

#include <vector>

#include "tessera/tensor/tensor.h"

namespace tessera::detail {

/// One rank's part of a parameter's update: contiguous shards of one compute type. The kernel
/// writes to the parameter and the moments.
struct Update {
  Tensor parameter;
  Tensor grad;
  std::vector<Tensor> moments;
  /// 1 for its first.
  int64_t step;
};

}  // namespace tessera::detail
