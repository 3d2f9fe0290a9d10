#pragma once

// Normalisation. The weight and the bias may be undefined.

#include "tessera/ops/arguments.h"

namespace tessera {

struct NormOptions {
  double eps = 1e-5;
};

/// Over the last dim.
DTensor layer_norm(const DTensor& x, const DTensor& weight = {}, const DTensor& bias = {},
                   const NormOptions& options = {});
DTensor rms_norm(const DTensor& x, const DTensor& weight = {}, const NormOptions& options = {});

/// For [batch, channels, ...], with a weight and a bias for each channel. The first normalises each
/// channel over all other dims, and the second each sample's group of channels, whatever the cuts.
DTensor batch_norm(const DTensor& x, const DTensor& weight = {}, const DTensor& bias = {},
                   const NormOptions& options = {});
DTensor group_norm(const DTensor& x, int64_t groups, const DTensor& weight = {},
                   const DTensor& bias = {}, const NormOptions& options = {});

}  // namespace tessera
