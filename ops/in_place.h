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

namespace detail {
template <class T>
void refuse_temporary_target() {
  static_assert(kNever<T>,
                "this DTensor is a temporary, so changing it would change nothing; write a part "
                "with index_put_");
}
}  // namespace detail

/// These only make the compiler name the remedy for x[i] += y.
template <class T>
void operator+=(DTensor&& /*x*/, const T& /*other*/) {
  detail::refuse_temporary_target<T>();
}
template <class T>
void operator-=(DTensor&& /*x*/, const T& /*other*/) {
  detail::refuse_temporary_target<T>();
}
template <class T>
void operator*=(DTensor&& /*x*/, const T& /*other*/) {
  detail::refuse_temporary_target<T>();
}
template <class T>
void operator/=(DTensor&& /*x*/, const T& /*other*/) {
  detail::refuse_temporary_target<T>();
}

}  // namespace tessera
