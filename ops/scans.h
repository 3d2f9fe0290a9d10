#pragma once

// Running totals beside `cumsum`. Along a cut dim, ranks exchange only the totals of their runs.

#include "tessera/ops/arguments.h"

namespace tessera {

/// Integers and bool give int64. It has gradients up to the second order, at zeros too.
DTensor cumprod(const DTensor& x, int dim);
/// log(cumsum(exp(x))) without overflow.
DTensor logcumsumexp(const DTensor& x, int dim);
/// Of equal elements the last counts, and from the first NaN on all are NaN.
ValuesAndIndices cummax(const DTensor& x, int dim);
ValuesAndIndices cummin(const DTensor& x, int dim);

/// Each element less the one before it, `n` times over. For bool, whether they differ.
DTensor diff(const DTensor& x, int64_t n = 1, int dim = -1);

}  // namespace tessera
