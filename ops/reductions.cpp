#include "tessera/ops/reductions.h"

#include "tessera/ops/binary.h"
#include "tessera/ops/comparison.h"
#include "tessera/ops/detail/reducing.h"
#include "tessera/ops/shapes.h"

namespace tessera {

using namespace detail;

namespace {

/// The attributes are the result's dtype, keepdim and the dims.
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

/// In the order of ReduceOp.
const Op kReductions[] = {{"sum", reduction_rule<ReduceOp::sum>},
                          {"mean", reduction_rule<ReduceOp::sum>},
                          {"amax", reduction_rule<ReduceOp::max>},
                          {"amin", reduction_rule<ReduceOp::min>},
                          {"prod", reduction_rule<ReduceOp::prod>}};

DType total_type(DType dtype) { return is_floating(dtype) ? dtype : DType::int64; }

DTensor extreme(std::string_view name, ReduceOp op, const DTensor& x, const DimList& list,
                bool keepdim) {
  const Dims dims = resolve(name, list, x.ndim());
  require_elements(name, x, dims);
  DTensor y = reduce(op, x, dims, keepdim, x.dtype());
  if (should_record({x})) {
    record(name, {y}, {x},
           [dims, keepdim, in = SavedTensor(x), out = SavedTensor(y)](const Backward& backward) {
             const DTensor chosen = in.get() == with_kept_dims(out.get(), dims, keepdim);
             const DTensor ties = reduce(ReduceOp::sum, chosen, dims, true, DType::int64);
             return Gradients{with_kept_dims(backward.grad(), dims, keepdim) / ties * chosen};
           });
  }
  return y;
}

DTensor truth(std::string_view name, ReduceOp op, const DTensor& x, const DimList& dims,
              bool keepdim) {
  return reduce(op, x, resolve(name, dims, x.ndim()), keepdim, DType::boolean);
}

}  // namespace

DTensor detail::reduce(ReduceOp op, const DTensor& x, const Dims& dims, bool keepdim, DType dtype) {
  Attributes attributes = {attribute(dtype), keepdim};
  attributes.append(dims);
  const Call call(kReductions[static_cast<size_t>(op)], {x}, attributes);
  if (op != ReduceOp::avg) {
    return call.wrap(local::reduce(op, call[0], dims, dtype).reshape(call.shape()));
  }
  // Divided before it is rounded, so that a half type cannot overflow on the way.
  const Tensor total = local::reduce(ReduceOp::sum, call[0], dims, compute_type(dtype));
  const Tensor count = Tensor::full({}, numel(pick(x.shape(), dims)), DType::int64, call.device());
  return call.wrap(local::map(MapOp::div, dtype, {&total, &count}).reshape(call.shape()));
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
  const Dims reduced = resolve("sum", dims, x.ndim());
  DTensor y = reduce(ReduceOp::sum, x, reduced, options.keepdim, total_type(x.dtype()));
  if (should_record({x})) {
    record("sum", {y}, {x}, [reduced, options, shape = x.shape()](const Backward& backward) {
      return Gradients{expand(with_kept_dims(backward.grad(), reduced, options.keepdim), shape)};
    });
  }
  return y;
}

DTensor mean(const DTensor& x, const DimList& dims, const ReduceOptions& options) {
  require_floating("mean", x);
  const Dims reduced = resolve("mean", dims, x.ndim());
  DTensor y = reduce(ReduceOp::avg, x, reduced, options.keepdim, x.dtype());
  if (should_record({x})) {
    record("mean", {y}, {x}, [reduced, options, shape = x.shape()](const Backward& backward) {
      return Gradients{expand(
          with_kept_dims(backward.grad() / numel(pick(shape, reduced)), reduced, options.keepdim),
          shape)};
    });
  }
  return y;
}

DTensor prod(const DTensor& x, const DimList& dims, const ReduceOptions& options) {
  const Dims reduced = resolve("prod", dims, x.ndim());
  DTensor y = reduce(ReduceOp::prod, x, reduced, options.keepdim, total_type(x.dtype()));
  if (should_record({x})) {
    // The product of all the others, without dividing by a zero.
    record("prod", {y}, {x}, [reduced, options, saved = SavedTensor(x)](const Backward& backward) {
      const DTensor is_zero = saved.get() == 0;
      const DTensor factors = where(is_zero, 1, saved.get());
      const DTensor other_zeros =
          reduce(ReduceOp::sum, is_zero, reduced, true, DType::int64) > is_zero;
      const DTensor others =
          reduce(ReduceOp::prod, factors, reduced, true, factors.dtype()) / factors;
      return Gradients{with_kept_dims(backward.grad(), reduced, options.keepdim) *
                       where(other_zeros, 0, others)};
    });
  }
  return y;
}

DTensor amax(const DTensor& x, const DimList& dims, const ReduceOptions& options) {
  return extreme("amax", ReduceOp::max, x, dims, options.keepdim);
}

DTensor amin(const DTensor& x, const DimList& dims, const ReduceOptions& options) {
  return extreme("amin", ReduceOp::min, x, dims, options.keepdim);
}

DTensor any(const DTensor& x, const DimList& dims, const ReduceOptions& options) {
  return truth("any", ReduceOp::max, x, dims, options.keepdim);
}

DTensor all(const DTensor& x, const DimList& dims, const ReduceOptions& options) {
  return truth("all", ReduceOp::min, x, dims, options.keepdim);
}

}  // namespace tessera
