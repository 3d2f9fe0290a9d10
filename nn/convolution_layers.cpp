#include "tessera/nn/convolution_layers.h"

#include <cmath>

#include "tessera/dtensor/detail/recipe.h"
#include "tessera/ops/detail/channel_norms.h"
#include "tessera/ops/detail/conv.h"
#include "tessera/ops/detail/elementwise.h"
#include "tessera/ops/ops.h"

namespace tessera::nn {
namespace {

using detail::fail;

Parameter conv_weight(int dims, bool transposed, int64_t in, int64_t out, const PerDim& kernel,
                      const ConvLayerOptions& options) {
  const int64_t groups = options.groups;
  if (std::min({in, out, groups}) < 1 || in % groups != 0 || out % groups != 0)
    fail(
        "Convolution: {} groups must divide its {} input and {} output channels, and all be 1 or "
        "more",
        groups, in, out);
  Shape shape = transposed ? Shape{in, out / groups} : Shape{out, in / groups};
  shape.append(kernel.resolve("Convolution", "the kernel", dims, 1));
  detail::check_shape("Convolution", shape);
  const auto fan_in = static_cast<double>(numel(shape.slice(1, shape.size())));
  return {shape, options.initializer ? options.initializer : uniform(1 / std::sqrt(fan_in))};
}

Shape for_spatial_dims(std::string_view layer, std::string_view name, const PerDim& numbers,
                       const DTensor& x, int64_t least) {
  if (x.ndim() < 3)
    fail("{}: the input has the shape {}; it must be [batch, channels, spatial...]", layer,
         x.shape());
  return numbers.resolve(layer, name, x.ndim() - 2, least);
}

}  // namespace

Convolution::Convolution(int dims, bool transposed, int64_t in, int64_t out, const PerDim& kernel,
                         const ConvLayerOptions& options)
    : weight(conv_weight(dims, transposed, in, out, kernel, options)),
      bias(options.bias ? Parameter({out}, constant(0)) : Parameter()),
      transposed_(transposed),
      options_{options.stride, options.padding,      options.dilation,
               options.groups, options.padding_mode, options.output_padding} {
  add("weight", weight, {.input_dim = transposed ? 0 : 1, .output_dim = transposed ? 1 : 0});
  add("bias", bias, {.output_dim = 0});
}

DTensor Convolution::forward(const DTensor& x) const {
  const DTensor kernel = weight.value();
  return detail::convolve(kernel.ndim() - 2, transposed_, x, kernel, bias.value(), options_);
}

DTensor Upsample::forward(const DTensor& x) const {
  Shape size = for_spatial_dims("Upsample", "the scale", scale_, x, 1);
  for (int i = 0; i < size.size(); ++i) size[i] *= x.size(2 + i);
  return interpolate(x, size, mode_);
}

DTensor Pad::forward(const DTensor& x) const {
  const Shape widths = for_spatial_dims("Pad", "the width", widths_, x, 0);
  DTensor y = x;
  for (int i = 0; i < widths.size(); ++i) y = pad(y, 2 + i, widths[i], widths[i], mode_);
  return y;
}

BatchNorm::BatchNorm(int64_t channels, const BatchNormOptions& options)
    : weight({channels}, constant(1)),
      bias({channels}, constant(0)),
      running_mean({channels}, constant(0), {.trainable = false}),
      running_var({channels}, constant(1), {.trainable = false}),
      options_(options) {
  if (!(options.momentum >= 0 && options.momentum <= 1))
    fail("BatchNorm: the momentum is {}; it must be from 0 to 1", options.momentum);
  add("weight", weight);
  add("bias", bias);
  add("running_mean", running_mean);
  add("running_var", running_var);
}

DTensor BatchNorm::forward(const DTensor& x) const {
  const DTensor scale = weight.value();
  const DTensor shift = bias.value();
  detail::check_channels("BatchNorm", x, {scale});
  const auto spread = [&](const Parameter& running) {
    return detail::along(detail::widened(running.value()), 1, x.ndim());
  };
  const detail::Moments moments = is_training()
                                      ? detail::channel_moments(x)
                                      : detail::Moments{spread(running_mean), spread(running_var)};
  const bool is_first_run = !RankContext::current().state<detail::Recording>().recomputes;
  if (is_training() && is_first_run && x.numel() > 0) {
    const NoGrad unrecorded;
    const auto update = [&](const Parameter& running, const DTensor& batch, double correction) {
      DTensor stored = running.stored();
      const DTensor kept = detail::widened(stored) * (1 - options_.momentum);
      copy_(stored, kept + flatten(batch) * (correction * options_.momentum));
    };
    const double count = static_cast<double>(x.numel()) / static_cast<double>(x.size(1));
    update(running_mean, moments.mean, 1);
    update(running_var, moments.variance, count / (count - 1));
  }
  return detail::normalize_channels(x, moments, scale, shift, options_.eps);
}

GroupNorm::GroupNorm(int64_t groups, int64_t channels, const NormOptions& options)
    : weight({channels}, constant(1)),
      bias({channels}, constant(0)),
      groups_(groups),
      options_(options) {
  if (groups < 1 || channels % groups != 0)
    fail("GroupNorm: {} groups do not divide {} channels", groups, channels);
  add("weight", weight);
  add("bias", bias);
}

DTensor GroupNorm::forward(const DTensor& x) const {
  const DTensor scale = weight.value();
  return group_norm(x, groups_, scale, bias.value(), options_);
}

}  // namespace tessera::nn
