#pragma once

// The rarer functions of each element. They compute in float64, and most give float32 for integers.

#include <optional>

#include "tessera/ops/arguments.h"

namespace tessera {

DTensor tan(const DTensor& x);
DTensor asin(const DTensor& x);
DTensor acos(const DTensor& x);
DTensor atan(const DTensor& x);
DTensor sinh(const DTensor& x);
DTensor cosh(const DTensor& x);
DTensor asinh(const DTensor& x);
DTensor acosh(const DTensor& x);
DTensor atanh(const DTensor& x);
DTensor exp2(const DTensor& x);
DTensor log2(const DTensor& x);
DTensor log10(const DTensor& x);
DTensor erfc(const DTensor& x);
DTensor erfinv(const DTensor& x);
/// It has gradients up to the second order.
DTensor lgamma(const DTensor& x);

/// These keep the dtype. `round` takes a half to the even neighbour.
DTensor ceil(const DTensor& x);
DTensor round(const DTensor& x);
DTensor trunc(const DTensor& x);

/// The angle of the point (x, y).
DTensor atan2(const TensorOrScalar& y, const TensorOrScalar& x);
/// sqrt(a * a + b * b) and log(exp(a) + exp(b)), without overflow on the way.
DTensor hypot(const TensorOrScalar& a, const TensorOrScalar& b);
DTensor logaddexp(const TensorOrScalar& a, const TensorOrScalar& b);

struct NanToNumOptions {
  double nan = 0;
  /// By default the greatest and the lowest finite value of the dtype.
  std::optional<double> posinf = {};
  std::optional<double> neginf = {};
};
DTensor nan_to_num(const DTensor& x, const NanToNumOptions& options = {});

}  // namespace tessera
