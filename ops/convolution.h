#pragma once

// Convolutions of [batch, channels, spatial...], with or without the batch dim. Any dims may be
// cut. Along spatial ones only the halos travel.

#include "tessera/dtensor/rule.h"
#include "tessera/ops/arguments.h"
#include "tessera/ops/per_dim.h"

namespace tessera {

struct ConvOptions {
  PerDim stride = 1;
  PerDim padding = 0;
  PerDim dilation = 1;
  int64_t groups = 1;
  /// Only for a convolution that is not transposed.
  PadMode padding_mode = PadMode::zeros;
  /// Only for a transposed one: so many more indices at the end of the result.
  PerDim output_padding = 0;
};

/// `weight` is [out, in / groups, kernel...], and `bias` is [out] or undefined.
DTensor conv1d(const DTensor& x, const DTensor& weight, const DTensor& bias = {},
               const ConvOptions& options = {});
DTensor conv2d(const DTensor& x, const DTensor& weight, const DTensor& bias = {},
               const ConvOptions& options = {});
DTensor conv3d(const DTensor& x, const DTensor& weight, const DTensor& bias = {},
               const ConvOptions& options = {});

/// `weight` is [in, out / groups, kernel...].
DTensor conv_transpose1d(const DTensor& x, const DTensor& weight, const DTensor& bias = {},
                         const ConvOptions& options = {});
DTensor conv_transpose2d(const DTensor& x, const DTensor& weight, const DTensor& bias = {},
                         const ConvOptions& options = {});
DTensor conv_transpose3d(const DTensor& x, const DTensor& weight, const DTensor& bias = {},
                         const ConvOptions& options = {});

}  // namespace tessera
