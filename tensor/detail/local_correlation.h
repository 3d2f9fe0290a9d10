#pragma once

// A convolution's arithmetic on one tile, which has its padding and its halo in it already.

#include "tessera/tensor/tensor.h"

namespace tessera::detail::local {

/// y[n, g, o, i] is the sum over c and k of x[n, g, c, i * stride + k * dilation] * w[g, o, c, k],
/// where i and k stand for one to three dims. No tensor is empty, and x has just what y needs.
struct Correlation {
  Shape stride;
  Shape dilation;
};

/// Writes to `y`, which may be a strided view. `w` is contiguous, and of the type in which the
/// device multiplies.
void correlate(const Correlation& how, const Tensor& x, const Tensor& w, const Tensor& y);
/// Adds the gradient of w to `total`, which is contiguous and of a compute type.
void add_weight_gradient(const Correlation& how, const Tensor& x, const Tensor& grad_y,
                         const Tensor& total);

/// Whether those two may copy each element of x for each tap of the kernel, for a matrix product.
bool copies_windows(DType compute, Device device);

}  // namespace tessera::detail::local
