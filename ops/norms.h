#pragma once

// Normalisation over the last dim. The weight and the bias may be undefined.

#include "tessera/ops/arguments.h"

namespace tessera {

struct NormOptions {
  double eps = 1e-5;
};

DTensor layer_norm(const DTensor& x, const DTensor& weight = {}, const DTensor& bias = {},
                   const NormOptions& options = {});
DTensor rms_norm(const DTensor& x, const DTensor& weight = {}, const NormOptions& options = {});

}  // namespace tessera
