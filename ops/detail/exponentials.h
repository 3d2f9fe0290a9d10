#pragma once

#include "tessera/ops/detail/support.h"

namespace tessera::detail {

/// The parts of a softmax, in the compute type and with the dims kept. They record nothing.
struct Exponentials {
  /// The largest element of each row.
  DTensor shift;
  /// exp(x - shift), and its sum over each row.
  DTensor terms;
  DTensor total;
};

/// With `finite_shift` an infinite shift becomes zero, so that log(total) + shift is still right.
Exponentials exponentials(const DTensor& x, const Dims& dims, bool finite_shift = false);

}  // namespace tessera::detail
