#pragma once

// Sums of picked rows on one device, and their transposes, which are a table's gradient.

#include "tessera/tensor/detail/local_ops.h"

namespace tessera::detail::local {

/// `Kernels::reduce_bags` for tensors of any strides. Sums and maxima are of the compute type.
Tensor reduce_bags(Bags bags);

/// Some rows of a table whose other rows are zeros.
struct SparseRows {
  /// Ascending and distinct.
  Tensor positions;
  /// [positions, width] of a compute type.
  Tensor values;
};

/// The transpose of a sum of `bags`, whose `table` holds a row for each bag: that row is added at
/// each of the bag's positions. The first gives a table of so many `rows`. The second gives only
/// the rows that were reached, and waits for the device to learn how many those are.
Tensor spread_bags(const Bags& bags, int64_t rows);
SparseRows spread_bags(const Bags& bags);

SparseRows add(const SparseRows& a, const SparseRows& b);

}  // namespace tessera::detail::local
