#pragma once

// Arithmetic, with PyTorch's broadcasting and type promotion.

#include <optional>

#include "tessera/ops/arguments.h"

namespace tessera {

DTensor add(const TensorOrScalar& a, const TensorOrScalar& b);
DTensor sub(const TensorOrScalar& a, const TensorOrScalar& b);
DTensor mul(const TensorOrScalar& a, const TensorOrScalar& b);
/// True division: integers give float32.
DTensor div(const TensorOrScalar& a, const TensorOrScalar& b);
/// Rounds down, and the remainder has the sign of `b`. An integer divisor of zero is an error.
DTensor floor_divide(const TensorOrScalar& a, const TensorOrScalar& b);
DTensor remainder(const TensorOrScalar& a, const TensorOrScalar& b);
DTensor pow(const TensorOrScalar& base, const TensorOrScalar& exponent);
/// Both keep NaN.
DTensor maximum(const TensorOrScalar& a, const TensorOrScalar& b);
DTensor minimum(const TensorOrScalar& a, const TensorOrScalar& b);
inline DTensor max(const DTensor& a, const DTensor& b) { return maximum(a, b); }
inline DTensor min(const DTensor& a, const DTensor& b) { return minimum(a, b); }

/// silu(gate) * up in one pass, keeping only the operands for backward.
DTensor swiglu(const DTensor& gate, const DTensor& up);

/// start + weight * (end - start)
DTensor lerp(const DTensor& start, const DTensor& end, const TensorOrScalar& weight);

struct ClampOptions {
  std::optional<Scalar> min = {};
  std::optional<Scalar> max = {};
};
DTensor clamp(const DTensor& x, const ClampOptions& bounds);
/// Either bound may be `{}`.
DTensor clamp(const DTensor& x, std::optional<Scalar> min, std::optional<Scalar> max);

inline DTensor operator+(const TensorOrScalar& a, const TensorOrScalar& b) { return add(a, b); }
inline DTensor operator-(const TensorOrScalar& a, const TensorOrScalar& b) { return sub(a, b); }
inline DTensor operator*(const TensorOrScalar& a, const TensorOrScalar& b) { return mul(a, b); }
inline DTensor operator/(const TensorOrScalar& a, const TensorOrScalar& b) { return div(a, b); }
inline DTensor operator%(const TensorOrScalar& a, const TensorOrScalar& b) {
  return remainder(a, b);
}

}  // namespace tessera
