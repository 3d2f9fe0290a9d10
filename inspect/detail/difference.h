#pragma once

#include <string>

#include "tessera/tensor/tensor.h"

namespace tessera::detail {

/// Empty if `found` has the dtype, shape and values of `wanted`, and else how it differs. Floats
/// may be off by `tolerance` times the largest finite magnitude in `wanted`, or times 1.
std::string difference(const Tensor& found, const Tensor& wanted, double tolerance);

}  // namespace tessera::detail
