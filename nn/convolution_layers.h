#pragma once

// Layers for images and fields, [batch, channels, spatial...]. Their names and the shapes of their
// parameters are PyTorch's.

#include "tessera/nn/module.h"
#include "tessera/ops/convolution.h"
#include "tessera/ops/norms.h"
#include "tessera/ops/pooling.h"

namespace tessera::nn {

struct ConvLayerOptions {
  PerDim stride = 1;
  PerDim padding = 0;
  PerDim dilation = 1;
  int64_t groups = 1;
  bool bias = true;
  PadMode padding_mode = PadMode::zeros;
  PerDim output_padding = 0;
  /// For the weight; by default uniform within 1 / sqrt(its elements for each index of dim 0).
  Initializer initializer = {};
};

/// What the convolutions of all dims share. `ColumnWise` and `RowWise` cut their channels.
class Convolution : public Layer {
 public:
  const Parameter weight;
  const Parameter bias;

 protected:
  Convolution(int dims, bool transposed, int64_t in, int64_t out, const PerDim& kernel,
              const ConvLayerOptions& options);

 private:
  DTensor forward(const DTensor& x) const override;

  bool transposed_;
  ConvOptions options_;
};

template <int kDims, bool kTransposed>
class ConvNd : public Convolution {
 public:
  ConvNd(int64_t in, int64_t out, const PerDim& kernel, const ConvLayerOptions& options = {})
      : Convolution(kDims, kTransposed, in, out, kernel, options) {}
};
using Conv1d = ConvNd<1, false>;
using Conv2d = ConvNd<2, false>;
using Conv3d = ConvNd<3, false>;
using ConvTranspose1d = ConvNd<1, true>;
using ConvTranspose2d = ConvNd<2, true>;
using ConvTranspose3d = ConvNd<3, true>;

template <DTensor (*kPool)(const DTensor&, const PerDim&, const PoolOptions&)>
class Pool : public Layer {
 public:
  explicit Pool(PerDim kernel, PoolOptions options = {})
      : kernel_(std::move(kernel)), options_(std::move(options)) {}

 private:
  DTensor forward(const DTensor& x) const override { return kPool(x, kernel_, options_); }

  PerDim kernel_;
  PoolOptions options_;
};
using MaxPool1d = Pool<max_pool1d>;
using MaxPool2d = Pool<max_pool2d>;
using MaxPool3d = Pool<max_pool3d>;
using AvgPool1d = Pool<avg_pool1d>;
using AvgPool2d = Pool<avg_pool2d>;
using AvgPool3d = Pool<avg_pool3d>;

template <DTensor (*kPool)(const DTensor&, const PerDim&)>
class AdaptivePool : public Layer {
 public:
  explicit AdaptivePool(PerDim size) : size_(std::move(size)) {}

 private:
  DTensor forward(const DTensor& x) const override { return kPool(x, size_); }

  PerDim size_;
};
using AdaptiveAvgPool1d = AdaptivePool<adaptive_avg_pool1d>;
using AdaptiveAvgPool2d = AdaptivePool<adaptive_avg_pool2d>;
using AdaptiveAvgPool3d = AdaptivePool<adaptive_avg_pool3d>;

/// Multiplies the spatial extents by `scale`.
class Upsample : public Layer {
 public:
  explicit Upsample(PerDim scale, Interpolation mode = Interpolation::nearest)
      : scale_(std::move(scale)), mode_(mode) {}

 private:
  DTensor forward(const DTensor& x) const override;

  PerDim scale_;
  Interpolation mode_;
};

/// Pads both ends of the spatial dims.
class Pad : public Layer {
 public:
  explicit Pad(PerDim widths, PadMode mode = PadMode::zeros)
      : widths_(std::move(widths)), mode_(mode) {}

 private:
  DTensor forward(const DTensor& x) const override;

  PerDim widths_;
  PadMode mode_;
};

struct BatchNormOptions {
  double eps = 1e-5;
  /// The share of each batch in the running statistics.
  double momentum = 0.1;
};

/// In training it takes the statistics of the whole batch, on all ranks; else the running ones.
class BatchNorm : public Layer {
 public:
  explicit BatchNorm(int64_t channels, const BatchNormOptions& options = {});

  const Parameter weight;
  const Parameter bias;
  const Parameter running_mean;
  const Parameter running_var;

 private:
  DTensor forward(const DTensor& x) const override;

  BatchNormOptions options_;
};
using BatchNorm1d = BatchNorm;
using BatchNorm2d = BatchNorm;
using BatchNorm3d = BatchNorm;

class GroupNorm : public Layer {
 public:
  GroupNorm(int64_t groups, int64_t channels, const NormOptions& options = {});

  const Parameter weight;
  const Parameter bias;

 private:
  DTensor forward(const DTensor& x) const override;

  int64_t groups_;
  NormOptions options_;
};

}  // namespace tessera::nn
