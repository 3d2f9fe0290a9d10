#include "tessera/ops/detail/channel_norms.h"

#include "tessera/dtensor/detail/composition.h"
#include "tessera/dtensor/detail/recipe.h"
#include "tessera/ops/detail/elementwise.h"
#include "tessera/ops/ops.h"

namespace tessera {
namespace detail {
namespace {

/// In two passes, since a mean that is large beside the spread would swallow it in one.
Moments moments_over(const DTensor& x, const Dims& dims) {
  const DTensor centre = with_nothing_pending(mean(x, dims, {.keepdim = true}));
  return {centre, with_nothing_pending(mean(square(x - centre), dims, {.keepdim = true}))};
}

DTensor scaled_and_shifted(const DTensor& x, const DTensor& weight, const DTensor& bias) {
  const DTensor scaled = weight.defined() ? x * along(weight, 1, x.ndim()) : x;
  return bias.defined() ? scaled + along(bias, 1, x.ndim()) : scaled;
}

}  // namespace

void check_channels(std::string_view op, const DTensor& x, const std::vector<DTensor>& vectors) {
  require_floating(op, x);
  if (x.ndim() < 2)
    fail("{}: the input has the shape {}; it must be [batch, channels, ...]", op, x.shape());
  for (const DTensor& vector : vectors) {
    if (vector.defined() && (vector.shape() != Shape{x.size(1)} || !is_floating(vector.dtype())))
      fail("{}: the input {} calls for a floating weight and bias of shape [{}], not {}{}", op,
           x.shape(), x.size(1), vector.dtype(), vector.shape());
  }
}

Moments channel_moments(const DTensor& x) {
  if (RankContext::current().state<Recording>().rows.count > 0) {
    fail(
        "batch_norm: a micro-batch does not have the whole batch's statistics; use group_norm, or "
        "the running ones after eval()");
  }
  Dims dims = all_dims(x.ndim());
  dims.erase(1);
  if (numel(pick(x.shape(), dims)) == 1)
    fail(
        "batch_norm: the shape {} has one value for each channel, and so no variance; give it a "
        "larger batch",
        x.shape());
  return moments_over(widened(x), dims);
}

DTensor normalize_channels(const DTensor& x, const Moments& moments, const DTensor& weight,
                           const DTensor& bias, double eps) {
  const DTensor centred = widened(x) - moments.mean;
  const DTensor scale = scaled_and_shifted(rsqrt(moments.variance + eps), weight, {});
  return as_type(scaled_and_shifted(centred * scale, {}, bias), x.dtype());
}

}  // namespace detail

DTensor batch_norm(const DTensor& x, const DTensor& weight, const DTensor& bias,
                   const NormOptions& options) {
  const detail::Composition steps("batch_norm");
  detail::check_channels("batch_norm", x, {weight, bias});
  return detail::normalize_channels(x, detail::channel_moments(x), weight, bias, options.eps);
}

DTensor group_norm(const DTensor& x, int64_t groups, const DTensor& weight, const DTensor& bias,
                   const NormOptions& options) {
  using namespace detail;
  const Composition steps("group_norm");
  check_channels("group_norm", x, {weight, bias});
  if (groups < 1 || x.size(1) % groups != 0)
    fail("group_norm: {} groups do not divide the channels of the shape {}", groups, x.shape());
  const DTensor grouped = unflatten(widened(x), 1, {groups, x.size(1) / groups});
  const Moments moments = moments_over(grouped, all_dims(grouped.ndim()).slice(2, grouped.ndim()));
  const DTensor normal = normalize_channels(grouped, moments, {}, {}, options.eps);
  return as_type(scaled_and_shifted(flatten(normal, 1, 2), weight, bias), x.dtype());
}

}  // namespace tessera
