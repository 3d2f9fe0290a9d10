// Softmax and its relatives. Along the last dim they are fused; otherwise they are compositions.

#include "tessera/ops/softmax.h"

#include "tessera/dtensor/detail/composition.h"
#include "tessera/ops/binary.h"
#include "tessera/ops/comparison.h"
#include "tessera/ops/detail/elementwise.h"
#include "tessera/ops/detail/exponentials.h"
#include "tessera/ops/detail/reducing.h"
#include "tessera/ops/unary.h"
#include "tessera/tensor/detail/fused_kernels.h"

namespace tessera {

using namespace detail;

namespace {

bool is_last(const DTensor& x, const Dims& dims) { return dims == Dims{x.ndim() - 1}; }

const BuiltIn<> kSumExponentials({
    .name = "sum_exponentials",
    .rule = [](const Signature& call) -> Rule {
      const Shape& shape = call.shapes[0];
      Rule rule;
      Rule::Term term = rule.free(shape.slice(0, shape.size() - 1));
      Rule::Term column = term;
      term.emplace_back(rule.reduced(shape.back()));
      column.emplace_back(rule.whole(1));
      return rule.operand(term).operand(column).result(column, call.dtypes[1]);
    },
    .kernel =
        [](const Call& call, NoAttributes) {
          Tensor out = call.empty();
          if (const auto* run = kernels(out)) {
            run->fused().sum_exponentials(as_rows(call[0]), call[1].contiguous(), out);
          }
          return out;
        },
});

struct Softmax {
  Dims dims;
  bool logarithm = false;

  void describe(AttributeWriter& writer) const {
    writer.for_kernel("dims", dims);
    writer.for_kernel("log", logarithm);
  }
};

Rule whole_rows_rule(const Signature& call) {
  Rule rule;
  const Rule::Term term = with_whole_dims(rule, call.shapes[0], {call.shapes[0].size() - 1});
  for (size_t i = 0; i < call.shapes.size(); ++i) rule.operand(term);
  return rule.result(term, call.dtypes[0]);
}

Tensors compose_softmax(const Tensors& operands, const Softmax& a) {
  const DTensor& x = operands[0];
  const DTensor shift = row_maxima(x, a.dims);
  const DTensor total = sum_exponentials(x, shift, a.dims);
  if (!a.logarithm) return {scaled_exp_difference(x, shift, reciprocal(total), x.dtype())};
  // The shift goes first: added to the logarithm, a large one would swallow its digits.
  return {map(kSub, {map(kSub, {x, shift}, shift.dtype()), log(total)}, x.dtype())};
}

/// From the result and its gradient.
Tensors compose_backward(const Tensors& operands, const Softmax& a) {
  const DTensor& y = operands[0];
  const DTensor g = as_type(operands[1], compute_type(y.dtype()));
  const DTensor gradient =
      a.logarithm ? g - exp(as_type(y, g.dtype())) * row_total(ReduceOp::sum, g, a.dims)
                  : y * (g - row_total(ReduceOp::sum, g * y, a.dims));
  return {as_type(gradient, y.dtype())};
}

const BuiltIn<Softmax> kSoftmaxBackward({
    .name = "softmax_backward",
    .rule = whole_rows_rule,
    .kernel =
        [](const Call& call, const Softmax& a) {
          Tensor out = call.empty();
          if (const auto* run = kernels(out)) {
            run->fused().softmax_backward(as_rows(call[0]), as_rows(call[1]), a.logarithm,
                                          as_rows(out));
          }
          return out;
        },
    .composition = compose_backward,
});

Gradients softmax_gradient(const OpBackward& backward, const Softmax& a) {
  const Tensors operands = {backward.result(), backward.grad()};
  return is_last(operands[0], a.dims) ? kSoftmaxBackward.apply(operands, a)
                                      : compose_backward(operands, a);
}

const BuiltIn<Softmax> kSoftmaxOfRows({
    .name = "softmax",
    .rule = whole_rows_rule,
    .kernel =
        [](const Call& call, const Softmax& a) {
          Tensor out = call.empty();
          if (const auto* run = kernels(out))
            run->fused().softmax(as_rows(call[0]), a.logarithm, as_rows(out));
          return out;
        },
    .gradient = softmax_gradient,
    .uses = {{.results = {0}}},
    .composition = compose_softmax,
});

const BuiltIn<Softmax> kSoftmax({.name = "softmax",
                                 .gradient = softmax_gradient,
                                 .uses = {{.results = {0}}},
                                 .composition = compose_softmax});

/// It keeps the dims, and gives the compute type.
const BuiltIn<Softmax> kLogSumExp({
    .name = "logsumexp",
    .gradient = [](const OpBackward& backward, const Softmax& /*attributes*/) -> Gradients {
      const DTensor& g = backward.grad();
      return {scaled_exp_difference(backward.operand(0), backward.result(), g, g.dtype())};
    },
    .composition = [](const Tensors& x, const Softmax& a) -> Tensors {
      // With a shift of zero in place of an infinite one, the sum below is still right.
      const DTensor largest = row_maxima(x[0], a.dims);
      const DTensor shift = where(isfinite(largest), largest, 0);
      return {log(sum_exponentials(x[0], shift, a.dims)) + shift};
    },
});

DTensor normalized(std::string_view op, const DTensor& x, int dim, bool logarithm) {
  const Composition steps(op);
  require_floating(op, x);
  const Dims dims = resolve(op, dim, x.ndim());
  return (is_last(x, dims) ? kSoftmaxOfRows : kSoftmax)({x}, {dims, logarithm});
}

}  // namespace

Tensor detail::as_rows(const Tensor& shard) {
  const Shape& shape = shard.shape();
  return shard.contiguous().reshape({numel(shape.slice(0, shape.size() - 1)), shape.back()});
}

DTensor detail::row_maxima(const DTensor& x, const Dims& dims) {
  const NoGrad scope;
  const DType dtype = compute_type(floating_type(x.dtype()));
  return with_nothing_pending(reduce(ReduceOp::max, with_nothing_pending(x), dims, true, dtype));
}

DTensor detail::sum_exponentials(const DTensor& x, const DTensor& shift, const Dims& dims) {
  if (is_last(x, dims) && is_floating(x.dtype()))
    return with_nothing_pending(kSumExponentials({x, shift}));
  return row_total(ReduceOp::sum, scaled_exp_difference(x, shift, 1, shift.dtype()), dims);
}

DTensor logsumexp(const DTensor& x, const DimList& dims, const ReduceOptions& options) {
  const Composition steps("logsumexp");
  const Dims reduced = resolve("logsumexp", dims, x.ndim());
  return as_type(as_asked(kLogSumExp({x}, {reduced}), reduced, options.keepdim),
                 floating_type(x.dtype()));
}

DTensor softmax(const DTensor& x, int dim) { return normalized("softmax", x, dim, false); }

DTensor log_softmax(const DTensor& x, int dim) { return normalized("log_softmax", x, dim, true); }

}  // namespace tessera
