#pragma once

// Pooling and resampling of the last dims. Along a cut one only the halos travel.

#include "tessera/ops/arguments.h"
#include "tessera/ops/per_dim.h"

namespace tessera {

struct PoolOptions {
  /// By default the kernel's size.
  PerDim stride = {};
  /// At most half of the kernel's size. An average counts it as zeros.
  PerDim padding = 0;
};

/// Of equal maxima, the first gets the gradient.
DTensor max_pool1d(const DTensor& x, const PerDim& kernel, const PoolOptions& options = {});
DTensor max_pool2d(const DTensor& x, const PerDim& kernel, const PoolOptions& options = {});
DTensor max_pool3d(const DTensor& x, const PerDim& kernel, const PoolOptions& options = {});

DTensor avg_pool1d(const DTensor& x, const PerDim& kernel, const PoolOptions& options = {});
DTensor avg_pool2d(const DTensor& x, const PerDim& kernel, const PoolOptions& options = {});
DTensor avg_pool3d(const DTensor& x, const PerDim& kernel, const PoolOptions& options = {});

/// Averages over windows that are chosen to give the extents `size`.
DTensor adaptive_avg_pool1d(const DTensor& x, const PerDim& size);
DTensor adaptive_avg_pool2d(const DTensor& x, const PerDim& size);
DTensor adaptive_avg_pool3d(const DTensor& x, const PerDim& size);

/// `linear` is PyTorch's linear, bilinear and trilinear, with corners not aligned.
enum class Interpolation : uint8_t { nearest, linear };

/// Gives the dims after [batch, channels] the extents `size`.
DTensor interpolate(const DTensor& x, const PerDim& size,
                    Interpolation mode = Interpolation::nearest);

}  // namespace tessera
