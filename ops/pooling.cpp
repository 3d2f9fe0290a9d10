// Pools go one dim at a time, so a window of k by k costs 2k and not k * k.

#include "tessera/ops/pooling.h"

#include "tessera/dtensor/detail/composition.h"
#include "tessera/ops/detail/elementwise.h"
#include "tessera/ops/detail/resampling.h"
#include "tessera/ops/detail/sliding.h"
#include "tessera/ops/ops.h"

namespace tessera {
namespace {

using namespace detail;

void check_pooled(std::string_view op, const DTensor& x, int dims) {
  if (x.ndim() < dims || numel(x.shape().slice(x.ndim() - dims, x.ndim())) == 0)
    fail("{}: the input has the shape {}; its last {} dims must be there, and not empty", op,
         x.shape(), dims);
}

DTensor first_maximum(const Tensors& taps, const Taps& of) {
  DTensor best = taps[0];
  if (!should_record({best})) {
    for (const DTensor& tap : std::span(taps).subspan(1)) best = maximum(best, tap);
    return best;
  }
  for (int64_t k = 1; k < std::ssize(taps); ++k) {
    const DTensor& tap = taps[k];
    const DTensor is_greater = tap > best;
    DTensor wins = logical_or(is_greater, isnan(tap));
    // The first element behind the padding wins even if it is -infinity too.
    const int64_t before = of.window.padding - k;
    if (before >= 0 && before % of.window.stride == 0)
      wins = logical_or(
          wins, along(arange_like(tap, of.dim), of.dim, tap.ndim()) == before / of.window.stride);
    best = where(wins, tap, best);
  }
  return best;
}

DTensor mean_of_taps(const Tensors& taps) {
  DTensor total = taps[0];
  for (const DTensor& tap : std::span(taps).subspan(1)) total = total + tap;
  return total / std::ssize(taps);
}

/// The last dim comes first, so that the first maximum is that of row-major order.
DTensor pool(std::string_view op, const DTensor& x, int dims, const PerDim& kernel,
             const PoolOptions& options, ReduceOp kind) {
  const Composition steps(op);
  check_pooled(op, x, dims);
  if (kind == ReduceOp::avg || is_complex(x.dtype())) require_floating(op, x);
  const Shape size = kernel.resolve(op, "the kernel", dims, 1);
  const Shape stride =
      options.stride.empty() ? size : options.stride.resolve(op, "the stride", dims, 1);
  const Shape padding = options.padding.resolve(op, "the padding", dims, 0);
  DTensor y = kind == ReduceOp::avg ? widened(x) : x;
  for (int i = dims - 1; i >= 0; --i) {
    const int dim = x.ndim() - dims + i;
    const int64_t room = x.size(dim) + 2 * padding[i] - size[i];
    if (room < 0 || 2 * padding[i] > size[i]) {
      fail(
          "{}: the kernel {} must fit the shape {} with the padding {}, which may be half of it at "
          "most",
          op, size, x.shape(), padding);
    }
    const Taps windows{dim,
                       {x.size(dim), size[i], stride[i], 1, padding[i]},
                       room / stride[i] + 1,
                       local::identity(kind, y.dtype())};
    const Tensors taps = taps_of(y, windows);
    y = kind == ReduceOp::avg ? mean_of_taps(taps) : first_maximum(taps, windows);
  }
  return as_type(y, x.dtype());
}

DTensor adaptive_pool(std::string_view op, const DTensor& x, int dims, const PerDim& size) {
  const Composition steps(op);
  check_pooled(op, x, dims);
  require_floating(op, x);
  const Shape extents = size.resolve(op, "the size", dims, 1);
  DTensor y = widened(x);
  // A mean over a whole dim needs no halo, only a sum of the ranks' parts.
  Dims whole;
  for (int i = 0; i < dims; ++i) {
    const int dim = x.ndim() - dims + i;
    if (extents[i] == 1) whole.push_back(dim);
    if (extents[i] > 1) y = resample(y, dim, extents[i], Resampling::average);
  }
  return as_type(whole.empty() ? y : mean(y, whole, {.keepdim = true}), x.dtype());
}

}  // namespace

DTensor max_pool1d(const DTensor& x, const PerDim& kernel, const PoolOptions& options) {
  return pool("max_pool1d", x, 1, kernel, options, ReduceOp::max);
}
DTensor max_pool2d(const DTensor& x, const PerDim& kernel, const PoolOptions& options) {
  return pool("max_pool2d", x, 2, kernel, options, ReduceOp::max);
}
DTensor max_pool3d(const DTensor& x, const PerDim& kernel, const PoolOptions& options) {
  return pool("max_pool3d", x, 3, kernel, options, ReduceOp::max);
}

DTensor avg_pool1d(const DTensor& x, const PerDim& kernel, const PoolOptions& options) {
  return pool("avg_pool1d", x, 1, kernel, options, ReduceOp::avg);
}
DTensor avg_pool2d(const DTensor& x, const PerDim& kernel, const PoolOptions& options) {
  return pool("avg_pool2d", x, 2, kernel, options, ReduceOp::avg);
}
DTensor avg_pool3d(const DTensor& x, const PerDim& kernel, const PoolOptions& options) {
  return pool("avg_pool3d", x, 3, kernel, options, ReduceOp::avg);
}

DTensor adaptive_avg_pool1d(const DTensor& x, const PerDim& size) {
  return adaptive_pool("adaptive_avg_pool1d", x, 1, size);
}
DTensor adaptive_avg_pool2d(const DTensor& x, const PerDim& size) {
  return adaptive_pool("adaptive_avg_pool2d", x, 2, size);
}
DTensor adaptive_avg_pool3d(const DTensor& x, const PerDim& size) {
  return adaptive_pool("adaptive_avg_pool3d", x, 3, size);
}

DTensor interpolate(const DTensor& x, const PerDim& size, Interpolation mode) {
  constexpr std::string_view kName = "interpolate";
  const Composition steps(kName);
  if (x.ndim() < 3)
    fail("interpolate: the input has the shape {}; it must be [batch, channels, spatial...]",
         x.shape());
  check_pooled(kName, x, x.ndim() - 2);
  const bool is_linear = mode == Interpolation::linear;
  if (is_linear) require_floating(kName, x);
  const Shape extents = size.resolve(kName, "the size", x.ndim() - 2, 1);
  DTensor y = to(x, is_linear ? compute_type(x.dtype()) : x.dtype());
  for (int dim = x.ndim() - 1; dim >= 2; --dim) {
    if (extents[dim - 2] != x.size(dim))
      y = resample(y, dim, extents[dim - 2], is_linear ? Resampling::linear : Resampling::nearest);
  }
  return as_type(y, x.dtype());
}

}  // namespace tessera
