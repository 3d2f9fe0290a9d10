#pragma once

#include "tessera/tensor/detail/local_ops.h"

namespace tessera::detail {

/// A shard times `factor`, as the terms of a mean need it. A factor of 1 costs nothing.
inline Tensor scaled(const Tensor& shard, double factor) {
  if (factor == 1) return shard;
  if (is_complex(shard.dtype())) return scaled(shard.view_as_real(), factor).view_as_complex();
  const Tensor scale = Tensor::full({}, factor, DType::float64, shard.device());
  return local::map(MapOp::mul, shard.dtype(), {&shard, &scale});
}

}  // namespace tessera::detail
