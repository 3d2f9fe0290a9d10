#include "tessera/ops/convolution.h"

#include "tessera/dtensor/detail/composition.h"
#include "tessera/ops/detail/conv.h"
#include "tessera/ops/detail/conv_kernels.h"
#include "tessera/ops/detail/elementwise.h"
#include "tessera/ops/detail/sliding.h"
#include "tessera/ops/padding.h"
#include "tessera/ops/shapes.h"

namespace tessera {
namespace {

using namespace detail;

/// Which of a convolution's three tensors an op makes from the other two.
enum class ConvResult : uint8_t { x, w, y };

template <ConvResult made>
Rule conv_rule(const Signature& call) {
  using enum ConvResult;
  const Shape& first = call.shapes[0];
  const int dims = first.size() - kConvLeadingDims;
  const auto list = [&](int i) { return call.attributes.slice(i * dims, (i + 1) * dims); };
  const auto [of_x, of_w, of_y, stride, padding, dilation] =
      std::array{list(0), list(1), list(2), list(3), list(4), list(5)};
  Rule rule;
  const auto factor = [&](int64_t extent, ConvResult lacks_it) {
    return made == lacks_it ? rule.reduced(extent) : rule.free(extent);
  };
  for (int i = 0; i < dims; ++i) factor(made == x ? of_x[i] : of_y[i], w);
  const Rule::Factor batch = factor(first[0], w);
  const Rule::Factor group = rule.free(first[1]);
  const Rule::Factor in = factor(made == x ? call.shapes[1][2] : first[2], y);
  const Rule::Factor out = factor(call.shapes[1][made == w ? 2 : 1], x);
  Rule::Term x_term = {batch, group, in};
  Rule::Term w_term = {group, out, in};
  Rule::Term y_term = {batch, group, out};
  for (int i = 0; i < dims; ++i) {
    const int64_t span = dilation[i] * (of_w[i] - 1);
    // Index j of x is read by the windows from (j + padding - span) / stride, rounded up.
    const Reach readers{of_y[i], 1, padding[i] - span + stride[i] - 1, padding[i], stride[i]};
    x_term.push_back(
        made == x ? Rule::Dim(i)
                  : Rule::Dim::sliding(i, {of_x[i], of_w[i], stride[i], dilation[i], padding[i]}));
    y_term.push_back(made == x ? reaching(i, readers) : Rule::Dim(i));
    w_term.emplace_back(rule.whole(of_w[i]));
  }
  rule.operand(made == x ? y_term : x_term).operand(made == w ? y_term : w_term).work(2);
  // A weight's gradient is a long sum over all ranks, so it is not rounded before that is done.
  if (made == w) return rule.result(w_term, compute_type(call.dtypes[0]));
  return rule.result(made == x ? x_term : y_term, call.dtypes[0]);
}

DTensor make_x(const DTensor& y, const DTensor& w, const ConvGeometry& geometry);
DTensor make_w(const DTensor& x, const DTensor& y, const ConvGeometry& geometry);
DTensor make_y(const DTensor& x, const DTensor& w, const ConvGeometry& geometry);

/// Each gradient puts that of the result in its place, and makes one of the other two tensors.
template <ConvResult made>
Gradients conv_gradient(const OpBackward& backward, const ConvGeometry& a) {
  using enum ConvResult;
  Gradients grads(2);
  const DTensor& g = backward.grad();
  if (backward.needs(0)) {
    const DTensor other = backward.operand(1);
    grads[0] = made == y   ? make_x(g, other, a)
               : made == x ? make_y(g, other, a)
                           : make_x(other, as_type(g, other.dtype()), a);
  }
  if (backward.needs(1)) {
    const DTensor other = backward.operand(0);
    grads[1] = made == y   ? make_w(other, g, a)
               : made == x ? make_w(g, other, a)
                           : make_y(other, as_type(g, other.dtype()), a);
  }
  return grads;
}

template <ConvResult made>
BuiltIn<ConvGeometry> conv_op(std::string_view name,
                              Tensor (*kernel)(const Call&, const ConvGeometry&)) {
  return BuiltIn<ConvGeometry>({.name = name,
                                .rule = conv_rule<made>,
                                .kernel = kernel,
                                .gradient = conv_gradient<made>,
                                .uses = {{.operands = {1}}, {.operands = {0}}}},
                               {.is_product = true});
}

const BuiltIn<ConvGeometry> kConvY = conv_op<ConvResult::y>("conv", conv_y);
const BuiltIn<ConvGeometry> kConvX = conv_op<ConvResult::x>("conv_transpose", conv_x);
const BuiltIn<ConvGeometry> kConvW = conv_op<ConvResult::w>("conv_weight_gradient", conv_w);

DTensor make_x(const DTensor& y, const DTensor& w, const ConvGeometry& geometry) {
  return kConvX({y, w}, geometry);
}
DTensor make_w(const DTensor& x, const DTensor& y, const ConvGeometry& geometry) {
  return kConvW({x, y}, geometry);
}
DTensor make_y(const DTensor& x, const DTensor& w, const ConvGeometry& geometry) {
  return kConvY({x, w}, geometry);
}

void check_conv_operands(std::string_view op, int dims, bool transposed, const DTensor& x,
                         const DTensor& weight, const DTensor& bias, int64_t groups) {
  check_defined(op, {x, weight});
  require_floating(op, x);
  const bool has_dims = weight.ndim() == dims + 2 && (x.ndim() == dims + 1 || x.ndim() == dims + 2);
  if (!has_dims || weight.numel() == 0 || groups < 1 || weight.size(0) % groups != 0 ||
      x.size(-dims - 1) != (transposed ? weight.size(0) : weight.size(1) * groups)) {
    fail(
        "{}: the input {} and the weight {} do not fit {} groups; they must be [batch, in, "
        "spatial...] and [{} / groups, kernel...], with {} spatial dims",
        op, x.shape(), weight.shape(), groups, transposed ? "in, out" : "out, in", dims);
  }
  if (weight.dtype() != x.dtype())
    fail("{}: the input is {} and the weight {}; convert one with to()", op, x.dtype(),
         weight.dtype());
  const int64_t out = transposed ? weight.size(1) * groups : weight.size(0);
  if (bias.defined() && (bias.shape() != Shape{out} || bias.dtype() != x.dtype()))
    fail("{}: the bias is {}{}, but the weight calls for {}[{}]", op, bias.dtype(), bias.shape(),
         x.dtype(), out);
}

ConvGeometry geometry_for(std::string_view op, bool transposed, const Shape& given,
                          const Shape& kernel, const ConvOptions& options) {
  const int dims = kernel.size();
  ConvGeometry geometry{given,
                        kernel,
                        given,
                        options.stride.resolve(op, "the stride", dims, 1),
                        options.padding.resolve(op, "the padding", dims, 0),
                        options.dilation.resolve(op, "the dilation", dims, 1)};
  const Shape extra = options.output_padding.resolve(op, "output_padding", dims, 0);
  if (transposed ? options.padding_mode != PadMode::zeros : std::ranges::max(extra) > 0)
    fail("{}: it has no {}; leave that option out", op,
         transposed ? "padding_mode" : "output_padding");
  for (int i = 0; i < dims; ++i) {
    const int64_t stride = geometry.stride[i];
    const int64_t overhang = geometry.dilation[i] * (kernel[i] - 1) + 1 - 2 * geometry.padding[i];
    if (extra[i] >= std::max(stride, geometry.dilation[i]))
      fail("{}: output_padding {} must be below the stride {} or the dilation {}", op, extra,
           geometry.stride, geometry.dilation);
    if (transposed) geometry.x[i] = (given[i] - 1) * stride + overhang + extra[i];
    if (!transposed) geometry.y[i] = given[i] < overhang ? 0 : (given[i] - overhang) / stride + 1;
    if (std::min(geometry.x[i], geometry.y[i]) < 1) {
      fail(
          "{}: the spatial extents {} with the kernel {}, the padding {} and the dilation {} leave "
          "no result; {}",
          op, given, kernel, geometry.padding, geometry.dilation,
          transposed ? "pad less" : "pad more");
    }
  }
  return geometry;
}

DTensor in_groups(const DTensor& x, int dim, int64_t groups) {
  return groups == 1 ? unsqueeze(x, dim) : unflatten(x, dim, {groups, x.size(dim) / groups});
}

}  // namespace

DTensor detail::convolve(int dims, bool transposed, const DTensor& x, const DTensor& weight,
                         const DTensor& bias, const ConvOptions& options) {
  constexpr std::string_view kNames[][3] = {
      {"conv1d", "conv2d", "conv3d"}, {"conv_transpose1d", "conv_transpose2d", "conv_transpose3d"}};
  const std::string_view op = kNames[transposed ? 1 : 0][dims - 1];
  const Composition steps(op);
  check_conv_operands(op, dims, transposed, x, weight, bias, options.groups);
  const bool has_batch = x.ndim() == dims + 2;
  DTensor input = has_batch ? x : unsqueeze(x, 0);
  ConvGeometry geometry = geometry_for(op, transposed, input.shape().slice(2, dims + 2),
                                       weight.shape().slice(2, dims + 2), options);
  for (int i = 0; i < dims && options.padding_mode != PadMode::zeros; ++i) {
    const int64_t width = std::exchange(geometry.padding[i], 0);
    if (width > 0) input = pad(input, 2 + i, width, width, options.padding_mode);
    geometry.x[i] += 2 * width;
  }
  input = in_groups(input, 1, options.groups);
  const DTensor grouped =
      (transposed ? make_x : make_y)(input, in_groups(weight, 0, options.groups), geometry);
  DTensor result = options.groups == 1 ? squeeze(grouped, 1) : flatten(grouped, 1, 2);
  if (bias.defined()) result = add_term(result, along(bias, 1, dims + 2));
  return has_batch ? result : squeeze(result, 0);
}

DTensor conv1d(const DTensor& x, const DTensor& weight, const DTensor& bias,
               const ConvOptions& options) {
  return convolve(1, false, x, weight, bias, options);
}

DTensor conv2d(const DTensor& x, const DTensor& weight, const DTensor& bias,
               const ConvOptions& options) {
  return convolve(2, false, x, weight, bias, options);
}

DTensor conv3d(const DTensor& x, const DTensor& weight, const DTensor& bias,
               const ConvOptions& options) {
  return convolve(3, false, x, weight, bias, options);
}

DTensor conv_transpose1d(const DTensor& x, const DTensor& weight, const DTensor& bias,
                         const ConvOptions& options) {
  return convolve(1, true, x, weight, bias, options);
}

DTensor conv_transpose2d(const DTensor& x, const DTensor& weight, const DTensor& bias,
                         const ConvOptions& options) {
  return convolve(2, true, x, weight, bias, options);
}

DTensor conv_transpose3d(const DTensor& x, const DTensor& weight, const DTensor& bias,
                         const ConvOptions& options) {
  return convolve(3, true, x, weight, bias, options);
}

}  // namespace tessera
