#pragma once

// The steps of a scan, for every device: add, mul, maximum, minimum and, for floats, logaddexp.

#include "tessera/tensor/detail/rare_math.h"

namespace tessera::detail {

/// A running total cannot be halved like a plain one, so it is kept wider.
template <class T>
using ScanTotal = std::conditional_t<std::is_integral_v<T>, int64_t, double>;

/// The total of no elements.
template <class Total>
constexpr Total scan_start(MapOp step) {
  using Limits = std::numeric_limits<Total>;
  if (step == MapOp::add) return 0;
  if (step == MapOp::mul) return 1;
  if (step == MapOp::minimum) return Limits::has_infinity ? Limits::infinity() : Limits::max();
  return Limits::has_infinity ? -Limits::infinity() : Limits::lowest();
}

template <class Total>
TESSERA_HOST_DEVICE Total scan_step(MapOp step, Total earlier, Total later) {
  if constexpr (std::is_floating_point_v<Total>) {
    if (step == MapOp::logaddexp) return log_add_exp(earlier, later);
  }
  return reduction_step(step, earlier, later);
}

}  // namespace tessera::detail
