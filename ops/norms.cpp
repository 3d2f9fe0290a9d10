#include "tessera/ops/norms.h"

#include "tessera/dtensor/detail/composition.h"
#include "tessera/ops/binary.h"
#include "tessera/ops/detail/support.h"
#include "tessera/ops/reductions.h"
#include "tessera/ops/unary.h"
#include "tessera/tensor/detail/fused_kernels.h"

namespace tessera {
namespace {

using namespace detail;

/// Operands with the dims of x come first, and `width` describes the others.
Rule::Term describe_operands(Rule& rule, const Signature& call, int like_x, bool sums_rows) {
  const Shape& shape = call.shapes[0];
  Rule::Term term;
  for (const int64_t extent : shape.slice(0, shape.size() - 1)) {
    term.emplace_back(sums_rows ? rule.reduced(extent) : rule.free(extent));
  }
  term.emplace_back(rule.whole(shape.back()));
  for (int i = 0; i < std::ssize(call.shapes); ++i) {
    rule.operand(i < like_x ? term : Rule::Term{term.back()});
  }
  return term;
}

const Op kNorm("norm", [](const Signature& call) {
  Rule rule;
  return rule.result(describe_operands(rule, call, 1, false), call.dtypes[0]);
});

const Op kNormBackward("norm_backward", [](const Signature& call) {
  Rule rule;
  const Rule::Term term = describe_operands(rule, call, 2, true);
  return rule.result(term, call.dtypes[0]).result({term.back()}, compute_type(call.dtypes[0]));
});

struct Settings {
  double eps;
  bool centered;
};

Tensor dense(const Tensor& shard, DType dtype) {
  return shard.to(compute_type(dtype)).contiguous();
}

NormProblem problem_of(const Tensor& x, const Tensor& weight, Settings settings) {
  return {dense(x, x.dtype()).reshape({-1, x.size(-1)}),
          weight.defined() ? dense(weight, x.dtype()) : weight, settings.eps, settings.centered};
}

Gradients fused_backward(const DTensor& x, const DTensor& weight, const DTensor& grad,
                         Settings settings) {
  Operands operands = {x, grad};
  if (weight.defined()) operands.push_back(&weight);
  const Call call(kNormBackward, operands);
  const Tensor grad_x = Tensor::empty(call.shape(0), call.dtype(1), call.device());
  const Tensor grad_weight = Tensor::zeros(call.shape(1), call.dtype(1), call.device());
  if (const auto* run = kernels(grad_x)) {
    run->fused().norm_backward(problem_of(call[0], weight.defined() ? call[2] : Tensor(), settings),
                               dense(call[1], x.dtype()), grad_x, grad_weight);
  }
  return {call.wrap(grad_x.to(x.dtype()), 0), call.wrap(grad_weight, 1), grad};
}

DTensor fused(std::string_view op, const DTensor& x, const DTensor& weight, const DTensor& bias,
              Settings settings) {
  Operands operands = {x};
  if (weight.defined()) operands.push_back(&weight);
  if (bias.defined()) operands.push_back(&bias);
  const Call call(kNorm, operands);
  const Tensor out = Tensor::empty(call.shape(), compute_type(x.dtype()), call.device());
  if (const auto* run = kernels(out)) {
    run->fused().norm(problem_of(call[0], weight.defined() ? call[1] : Tensor(), settings),
                      bias.defined() ? dense(call[operands.size() - 1], x.dtype()) : Tensor(), out);
  }
  DTensor y = call.wrap(out.to(x.dtype()));
  if (should_record(operands)) {
    record(op, {y}, {x, weight, bias},
           [settings, in = SavedTensor(x), scale = SavedTensor(weight)](const Backward& backward) {
             return fused_backward(in.get(), scale.get(), backward.grad(), settings);
           });
  }
  return y;
}

/// For a last dim that is cut: only the statistics travel.
DTensor composed(const DTensor& x, const DTensor& weight, const DTensor& bias, Settings settings) {
  const auto row_mean = [](const DTensor& values) {
    const DTensor partial = mean(values, -1, {.keepdim = true});
    DTensor total = with_nothing_pending(partial);
    if (should_record({partial})) {
      record("mean", {total}, {partial}, [](const Backward& backward) { return backward.grads; });
    }
    return total;
  };
  DTensor y = as_type(x, compute_type(x.dtype()));
  if (settings.centered) y = y - row_mean(y);
  y = y * rsqrt(row_mean(y * y) + settings.eps);
  if (weight.defined()) y = y * weight;
  return as_type(bias.defined() ? y + bias : y, x.dtype());
}

DTensor normalize(std::string_view op, const DTensor& x, const DTensor& weight, const DTensor& bias,
                  Settings settings) {
  const Composition steps(op);
  require_floating(op, x);
  if (x.ndim() == 0) fail("{}: the tensor has no dim to normalise", op);
  for (const DTensor* affine : {&weight, &bias}) {
    if (affine->defined() && affine->shape() != Shape{x.size(-1)}) {
      fail("{}: the {} has the shape {}, but the input's last dim is {}", op,
           affine == &weight ? "weight" : "bias", affine->shape(), x.size(-1));
    }
  }
  if (!(settings.eps >= 0)) fail("{}: eps is {}; it must be 0 or more", op, settings.eps);
  const auto is_cut = [](const DTensor& t) {
    return t.defined() && !t.layout().cut_dims(t.ndim() - 1).empty();
  };
  // A weight that is cut along a mesh dim which the rows do not use can cut the result for free.
  const auto cuts_freely = [&](const DTensor& t) {
    return is_cut(t) &&
           (t.mesh() != x.mesh() || (t.layout().cut_dims() & x.layout().cut_dims()).empty());
  };
  return is_cut(x) || cuts_freely(weight) || cuts_freely(bias)
             ? composed(x, weight, bias, settings)
             : fused(op, x, weight, bias, settings);
}

}  // namespace

DTensor layer_norm(const DTensor& x, const DTensor& weight, const DTensor& bias,
                   const NormOptions& options) {
  return normalize("layer_norm", x, weight, bias, {options.eps, true});
}

DTensor rms_norm(const DTensor& x, const DTensor& weight, const NormOptions& options) {
  return normalize("rms_norm", x, weight, {}, {options.eps, false});
}

}  // namespace tessera
