#pragma once

// An in-place op changes the one tensor that it is given, which keeps its shape, dtype and
// placements; only inside `StrictMode` may it gain or lose a pending reduction.
// Slices and other results are values of their own, so these do not compile on temporaries.

#include "tessera/ops/binary.h"

namespace tessera {

DTensor& add_(DTensor& x, const TensorOrScalar& other);
DTensor& sub_(DTensor& x, const TensorOrScalar& other);
DTensor& mul_(DTensor& x, const TensorOrScalar& other);
DTensor& div_(DTensor& x, const TensorOrScalar& other);
DTensor& clamp_(DTensor& x, const ClampOptions& bounds);
/// Broadcasts and converts `source`.
DTensor& copy_(DTensor& x, const TensorOrScalar& source);
DTensor& fill_(DTensor& x, const TensorOrScalar& value);
DTensor& masked_fill_(DTensor& x, const DTensor& mask, Scalar value);
/// Overwrites the indices from `start` of `dim` with `source`, whose other dims broadcast. Only
/// that part is touched, unless a slice of `x` is still alive.
DTensor& write_slice_(DTensor& x, const DTensor& source, int dim, int64_t start);

inline DTensor& operator+=(DTensor& x, const TensorOrScalar& other) { return add_(x, other); }
inline DTensor& operator-=(DTensor& x, const TensorOrScalar& other) { return sub_(x, other); }
inline DTensor& operator*=(DTensor& x, const TensorOrScalar& other) { return mul_(x, other); }
inline DTensor& operator/=(DTensor& x, const TensorOrScalar& other) { return div_(x, other); }

void operator+=(DTensor&&, const detail::a_temporary_cannot_change_use_index_put_&) = delete;
void operator-=(DTensor&&, const detail::a_temporary_cannot_change_use_index_put_&) = delete;
void operator*=(DTensor&&, const detail::a_temporary_cannot_change_use_index_put_&) = delete;
void operator/=(DTensor&&, const detail::a_temporary_cannot_change_use_index_put_&) = delete;

}  // namespace tessera
