#include "tessera/ops/reductions.h"

#include "tessera/ops/binary.h"
#include "tessera/ops/comparison.h"
#include "tessera/ops/complex_numbers.h"
#include "tessera/ops/detail/reducing.h"
#include "tessera/ops/shapes.h"

namespace tessera {

using namespace detail;

namespace {

struct Reducing {
  DType dtype;
  bool keepdim;
  Dims dims;

  void describe(AttributeWriter& writer) const {
    writer.for_rule("dtype", dtype);
    writer.for_rule("keepdim", keepdim);
    writer.for_rule("dims", dims);
  }
  /// `reduced` so that it broadcasts to the operand, as a single value does anyway.
  DTensor kept(const DTensor& reduced) const {
    return reduced.ndim() == 0 ? reduced : with_kept_dims(reduced, dims, keepdim);
  }
};

template <ReduceOp op>
Rule reduction_rule(const Signature& call) {
  const Attributes dims = call.attributes.slice(2, call.attributes.size());
  Rule rule;
  Rule::Term operand;
  Rule::Term result;
  for (int dim = 0; dim < call.shapes[0].size(); ++dim) {
    const int64_t extent = call.shapes[0][dim];
    operand.emplace_back(dims.contains(dim) ? rule.reduced(extent, op) : rule.free(extent));
    if (!dims.contains(dim)) {
      result.push_back(operand.back());
    } else if (call.attributes[1] != 0) {
      result.push_back(Rule::Dim::product({}));
    }
  }
  rule.operand(operand).result(result, attribute_as<DType>(call, 0)).may_widen();
  return op == ReduceOp::sum ? rule.linear_in({0}) : rule.commutes_with(op, {0});
}

template <ReduceOp op>
OpShards reduction_kernel(const Call& call, const Reducing& a) {
  return local::reduce(op, call[0], a.dims, a.dtype).reshape(call.shape());
}

/// It divides before it rounds, so that a half type cannot overflow on the way.
OpShards mean_kernel(const Call& call, const Reducing& a) {
  const Tensor total = local::reduce(ReduceOp::sum, call[0], a.dims, compute_type(a.dtype));
  const Tensor count = Tensor::full({}, numel(pick(call.signature().shapes[0], a.dims)),
                                    DType::int64, call.device());
  return local::map(MapOp::div, a.dtype, {&total, &count}).reshape(call.shape());
}

Gradients sum_gradient(const OpBackward& backward, const Reducing& a) {
  return {expand(a.kept(backward.grad()), backward.shape(0))};
}

Gradients mean_gradient(const OpBackward& backward, const Reducing& a) {
  const Shape& shape = backward.shape(0);
  return {expand(a.kept(backward.grad() / numel(pick(shape, a.dims))), shape)};
}

Gradients extreme_gradient(const OpBackward& backward, const Reducing& a) {
  const DTensor chosen = backward.operand(0) == a.kept(backward.result());
  const DTensor ties = reduce(ReduceOp::sum, chosen, a.dims, true, DType::int64);
  return {a.kept(backward.grad()) / ties * chosen};
}

const BuiltIn<> kRightToFirstOrder(right_to_first_order("prod"));

/// The product of all the others, without dividing by a zero.
Gradients prod_gradient(const OpBackward& backward, const Reducing& a) {
  const auto total = [&](ReduceOp op, const DTensor& x, DType dtype) {
    return reduce(op, x, a.dims, true, dtype);
  };
  const DTensor x = backward.operand(0);
  const DTensor is_zero = x == 0;
  const DTensor factors = where(is_zero, 1, x);
  const DTensor other_zeros = total(ReduceOp::sum, is_zero, DType::int64) - is_zero;
  const DTensor others = total(ReduceOp::prod, factors, x.dtype()) / factors;
  DTensor slope = where(other_zeros > 0, 0, others);
  if (should_record({x})) {
    // Beside one other zero the slope is zero, but changes with that element.
    const DTensor zeros = kRightToFirstOrder({where(is_zero, x, 0)});
    slope = slope +
            where(other_zeros == 1, others, 0) * (total(ReduceOp::sum, zeros, x.dtype()) - zeros);
  }
  return {a.kept(backward.grad()) * slope};
}

const BuiltIn<Reducing> kSum({"sum", reduction_rule<ReduceOp::sum>, reduction_kernel<ReduceOp::sum>,
                              sum_gradient, uses_nothing()});
const BuiltIn<Reducing> kMean({"mean", reduction_rule<ReduceOp::sum>, mean_kernel, mean_gradient,
                               uses_nothing()});
const BuiltIn<Reducing> kMax({"amax", reduction_rule<ReduceOp::max>,
                              reduction_kernel<ReduceOp::max>, extreme_gradient});
const BuiltIn<Reducing> kMin({"amin", reduction_rule<ReduceOp::min>,
                              reduction_kernel<ReduceOp::min>, extreme_gradient});
const BuiltIn<Reducing> kProd({"prod",
                               reduction_rule<ReduceOp::prod>,
                               reduction_kernel<ReduceOp::prod>,
                               prod_gradient,
                               {{.operands = {0}}}});

DType total_type(DType dtype) { return is_inexact(dtype) ? dtype : DType::int64; }

DTensor extreme(std::string_view name, ReduceOp op, const DTensor& x, const DimList& list,
                bool keepdim) {
  const Dims dims = resolve(name, list, x.ndim());
  require_elements(name, x, dims);
  return reduce(op, x, dims, keepdim, x.dtype());
}

DTensor truth(std::string_view name, ReduceOp op, const DTensor& x, const DimList& dims,
              bool keepdim) {
  return reduce(op, x, resolve(name, dims, x.ndim()), keepdim, DType::boolean);
}

}  // namespace

DTensor detail::reduce(ReduceOp op, const DTensor& x, const Dims& dims, bool keepdim, DType dtype) {
  if (is_complex(x.dtype()) && (op == ReduceOp::sum || op == ReduceOp::avg))
    return view_as_complex(reduce(op, view_as_real(x), dims, keepdim, real_type(dtype)));
  // In the order of ReduceOp.
  const BuiltIn<Reducing>* const ops[] = {&kSum, &kMean, &kMax, &kMin, &kProd};
  return (*ops[static_cast<size_t>(op)])({x}, {dtype, keepdim, dims});
}

DTensor detail::row_total(ReduceOp op, const DTensor& x, const Dims& dims) {
  return with_nothing_pending(reduce(op, x, dims, true, compute_type(x.dtype())));
}

DTensor detail::with_kept_dims(const DTensor& reduced, const Dims& dims, bool keepdim) {
  DTensor kept = reduced;
  for (const int dim : keepdim ? Dims() : dims) kept = unsqueeze(kept, dim);
  return kept;
}

DTensor detail::as_asked(const DTensor& kept, const Dims& dims, bool keepdim) {
  return keepdim || dims.empty() ? kept : squeeze(kept, dims);
}

void detail::require_elements(std::string_view op, const DTensor& x, const Dims& dims) {
  if (numel(pick(x.shape(), dims)) == 0) {
    fail("{}: the dims {} of the shape {} have no element to pick", op, dims, x.shape());
  }
}

DTensor sum(const DTensor& x, const DimList& dims, const ReduceOptions& options) {
  return detail::reduce(ReduceOp::sum, x, resolve("sum", dims, x.ndim()), options.keepdim,
                        total_type(x.dtype()));
}

DTensor mean(const DTensor& x, const DimList& dims, const ReduceOptions& options) {
  if (!is_complex(x.dtype())) require_floating("mean", x);
  return detail::reduce(ReduceOp::avg, x, resolve("mean", dims, x.ndim()), options.keepdim,
                        x.dtype());
}

DTensor prod(const DTensor& x, const DimList& dims, const ReduceOptions& options) {
  return kProd({x}, {total_type(x.dtype()), options.keepdim, resolve("prod", dims, x.ndim())});
}

DTensor amax(const DTensor& x, const DimList& dims, const ReduceOptions& options) {
  return extreme("amax", ReduceOp::max, x, dims, options.keepdim);
}

DTensor amin(const DTensor& x, const DimList& dims, const ReduceOptions& options) {
  return extreme("amin", ReduceOp::min, x, dims, options.keepdim);
}

DTensor max(const DTensor& x) { return extreme("max", ReduceOp::max, x, {}, false); }

DTensor min(const DTensor& x) { return extreme("min", ReduceOp::min, x, {}, false); }

DTensor any(const DTensor& x, const DimList& dims, const ReduceOptions& options) {
  return truth("any", ReduceOp::max, x, dims, options.keepdim);
}

DTensor all(const DTensor& x, const DimList& dims, const ReduceOptions& options) {
  return truth("all", ReduceOp::min, x, dims, options.keepdim);
}

}  // namespace tessera
