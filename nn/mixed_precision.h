#pragma once

#include "tessera/nn/module.h"

namespace tessera::nn {

/// Makes the layers of `module` compute in `dtype`. The parameters, the reduction of their
/// gradients and the optimizer keep their own, and fully sharded ones travel in `dtype`.
void mixed_precision(const Module& module, DType dtype = DType::bfloat16);

}  // namespace tessera::nn
