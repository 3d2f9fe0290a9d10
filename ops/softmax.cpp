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

Rule whole_rows_rule(const Signature& call) {
  const Shape& shape = call.shapes[0];
  Rule rule;
  Rule::Term term = rule.free(shape.slice(0, shape.size() - 1));
  term.emplace_back(rule.whole(shape.back()));
  for (size_t i = 0; i < call.shapes.size(); ++i) rule.operand(term);
  return rule.result(term, call.dtypes[0]);
}

const Op kSoftmax("softmax", whole_rows_rule);
const Op kSoftmaxBackward("softmax_backward", whole_rows_rule);

const Op kSumExponentials("sum_exponentials", [](const Signature& call) {
  const Shape& shape = call.shapes[0];
  Rule rule;
  Rule::Term term = rule.free(shape.slice(0, shape.size() - 1));
  Rule::Term column = term;
  term.emplace_back(rule.reduced(shape.back()));
  column.emplace_back(rule.whole(1));
  return rule.operand(term).operand(column).result(column, call.dtypes[1]);
});

bool is_last(const DTensor& x, const Dims& dims) { return dims == Dims{x.ndim() - 1}; }

DTensor row_sum(const DTensor& x, const Dims& dims) {
  return with_nothing_pending(reduce(ReduceOp::sum, x, dims, true, compute_type(x.dtype())));
}

DTensor sum_exponentials(const DTensor& x, const DTensor& shift, const Dims& dims) {
  if (!is_last(x, dims) || !is_floating(x.dtype())) {
    return row_sum(scaled_exp_difference(x, shift, 1, shift.dtype()), dims);
  }
  const Call call(kSumExponentials, {x, shift});
  Tensor out = call.empty();
  if (const auto* run = kernels(out)) {
    run->fused().sum_exponentials(as_rows(call[0]), call[1].contiguous(), out);
  }
  return with_nothing_pending(call.wrap(std::move(out)));
}

DTensor fused(const DTensor& x, bool logarithm) {
  const Call call(kSoftmax, {x});
  Tensor out = call.empty();
  if (const auto* run = kernels(out)) {
    run->fused().softmax(as_rows(call[0]), logarithm, as_rows(out));
  }
  return call.wrap(std::move(out));
}

DTensor fused_backward(const DTensor& y, const DTensor& grad, bool logarithm) {
  const Call call(kSoftmaxBackward, {y, grad});
  Tensor out = call.empty();
  if (const auto* run = kernels(out)) {
    run->fused().softmax_backward(as_rows(call[0]), as_rows(call[1]), logarithm, as_rows(out));
  }
  return call.wrap(std::move(out));
}

DTensor composed(const DTensor& x, const Dims& dims, bool logarithm) {
  const NoGrad scope;
  const auto [shift, total] = exponentials(x, dims);
  if (!logarithm) return scaled_exp_difference(x, shift, reciprocal(total), x.dtype());
  // The shift goes first: added to the logarithm, a large one would swallow its digits.
  const DTensor shifted = map(kSub, {x, shift}, shift.dtype());
  const DTensor log_total = log(total);
  return map(kSub, {shifted, log_total}, x.dtype());
}

DTensor composed_backward(const DTensor& y, const DTensor& grad, const Dims& dims, bool logarithm) {
  const DType dtype = compute_type(y.dtype());
  if (logarithm) return grad - exp(as_type(y, dtype)) * row_sum(grad, dims);
  const DTensor g = as_type(grad, dtype);
  return y * (g - row_sum(g * y, dims));
}

DTensor normalized(std::string_view op, const DTensor& x, int dim, bool logarithm) {
  const Composition steps(op);
  require_floating(op, x);
  const Dims dims = resolve(op, dim, x.ndim());
  const bool fuses = is_last(x, dims) && x.layout().cut_dims(dims[0]).empty();
  DTensor y = fuses ? fused(x, logarithm) : composed(x, dims, logarithm);
  if (should_record({x})) {
    record(op, {y}, {x}, [=, out = SavedTensor(y)](const Backward& backward) {
      return Gradients{fuses ? fused_backward(out.get(), backward.grad(), logarithm)
                             : composed_backward(out.get(), backward.grad(), dims, logarithm)};
    });
  }
  return y;
}

}  // namespace

Tensor detail::as_rows(const Tensor& shard) {
  const Shape& shape = shard.shape();
  return shard.contiguous().reshape({numel(shape.slice(0, shape.size() - 1)), shape.back()});
}

Exponentials detail::exponentials(const DTensor& x, const Dims& dims, bool finite_shift) {
  const NoGrad scope;
  const DType dtype = compute_type(floating_type(x.dtype()));
  const DTensor values = with_nothing_pending(x);
  DTensor shift = with_nothing_pending(reduce(ReduceOp::max, values, dims, true, dtype));
  if (finite_shift) shift = where(isfinite(shift), shift, 0);
  return {shift, sum_exponentials(values, shift, dims)};
}

DTensor logsumexp(const DTensor& x, const DimList& dims, const ReduceOptions& options) {
  const Composition steps("logsumexp");
  const Dims reduced = resolve("logsumexp", dims, x.ndim());
  const Exponentials parts = exponentials(x, reduced, true);
  const DTensor kept = log(parts.total) + parts.shift;
  DTensor y = to(as_asked(kept, reduced, options.keepdim), floating_type(x.dtype()));
  if (should_record({x})) {
    record("logsumexp", {y}, {x},
           [=, in = SavedTensor(x), out = SavedTensor(kept)](const Backward& backward) {
             const DTensor g = with_kept_dims(backward.grad(), reduced, options.keepdim);
             return Gradients{scaled_exp_difference(in.get(), out.get(), g, g.dtype())};
           });
  }
  return y;
}

DTensor softmax(const DTensor& x, int dim) { return normalized("softmax", x, dim, false); }

DTensor log_softmax(const DTensor& x, int dim) { return normalized("log_softmax", x, dim, true); }

}  // namespace tessera
