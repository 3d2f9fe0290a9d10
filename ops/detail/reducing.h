#pragma once

#include "tessera/ops/detail/support.h"

namespace tessera::detail {

/// Reduces the resolved `dims` and gives `dtype`. Avg divides by the global count and leaves a sum
/// pending. Max and min of nothing are their identities.
DTensor reduce(ReduceOp op, const DTensor& x, const Dims& dims, bool keepdim, DType dtype);

/// The sum or the mean over `dims`, which stay, in the compute type and with nothing pending.
DTensor row_total(ReduceOp op, const DTensor& x, const Dims& dims);

/// The result of a reduction, or its gradient, with the reduced dims back in place at extent 1.
DTensor with_kept_dims(const DTensor& reduced, const Dims& dims, bool keepdim);
/// The reverse: `kept` as the caller asked for it.
DTensor as_asked(const DTensor& kept, const Dims& dims, bool keepdim);

/// Refuses to pick an element from none.
void require_elements(std::string_view op, const DTensor& x, const Dims& dims);

}  // namespace tessera::detail
