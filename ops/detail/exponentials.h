#pragma once

#include "tessera/ops/detail/support.h"

namespace tessera::detail {

// The statistics of a softmax, in the compute type and with the dims kept. They have no gradients.

/// The largest element of each row.
DTensor row_maxima(const DTensor& x, const Dims& dims);

/// The sum of exp(x - shift) over each row.
DTensor sum_exponentials(const DTensor& x, const DTensor& shift, const Dims& dims);

/// A shard as a contiguous [rows, its last dim].
Tensor as_rows(const Tensor& shard);

}  // namespace tessera::detail
