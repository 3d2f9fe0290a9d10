#pragma once

#include "tessera/ops/convolution.h"

namespace tessera::detail {

/// Any of the convolutions, by the number of its spatial dims.
DTensor convolve(int dims, bool transposed, const DTensor& x, const DTensor& weight,
                 const DTensor& bias, const ConvOptions& options);

}  // namespace tessera::detail
