#pragma once

// Comparisons and logic, which give bool, and choosing by them.

#include "tessera/ops/arguments.h"

namespace tessera {

DTensor eq(const TensorOrScalar& a, const TensorOrScalar& b);
DTensor ne(const TensorOrScalar& a, const TensorOrScalar& b);
DTensor lt(const TensorOrScalar& a, const TensorOrScalar& b);
DTensor le(const TensorOrScalar& a, const TensorOrScalar& b);
DTensor gt(const TensorOrScalar& a, const TensorOrScalar& b);
DTensor ge(const TensorOrScalar& a, const TensorOrScalar& b);
DTensor isnan(const DTensor& x);
DTensor isinf(const DTensor& x);
DTensor isfinite(const DTensor& x);

/// Anything but zero counts as true.
DTensor logical_and(const TensorOrScalar& a, const TensorOrScalar& b);
DTensor logical_or(const TensorOrScalar& a, const TensorOrScalar& b);
DTensor logical_xor(const TensorOrScalar& a, const TensorOrScalar& b);
DTensor logical_not(const DTensor& x);

/// `a` where the bool `condition` holds, and else `b`.
DTensor where(const DTensor& condition, const TensorOrScalar& a, const TensorOrScalar& b);
/// `x` with `value` where `mask` holds.
DTensor masked_fill(const DTensor& x, const DTensor& mask, Scalar value);
/// Of the last two dims, the part on and below, or above, a diagonal; zeros elsewhere.
DTensor tril(const DTensor& x, int64_t diagonal = 0);
DTensor triu(const DTensor& x, int64_t diagonal = 0);

struct CloseOptions {
  double rtol = 1e-5;
  double atol = 1e-8;
  bool equal_nan = false;
};
/// Whether |a - b| <= atol + rtol * |b| everywhere; the same answer on every rank.
bool allclose(const DTensor& a, const DTensor& b, const CloseOptions& options = {});

inline DTensor operator==(const TensorOrScalar& a, const TensorOrScalar& b) { return eq(a, b); }
inline DTensor operator!=(const TensorOrScalar& a, const TensorOrScalar& b) { return ne(a, b); }
inline DTensor operator<(const TensorOrScalar& a, const TensorOrScalar& b) { return lt(a, b); }
inline DTensor operator<=(const TensorOrScalar& a, const TensorOrScalar& b) { return le(a, b); }
inline DTensor operator>(const TensorOrScalar& a, const TensorOrScalar& b) { return gt(a, b); }
inline DTensor operator>=(const TensorOrScalar& a, const TensorOrScalar& b) { return ge(a, b); }

}  // namespace tessera
