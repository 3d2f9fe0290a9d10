#include "tessera/ops/statistics.h"

#include <cmath>

#include "tessera/dtensor/detail/composition.h"
#include "tessera/ops/binary.h"
#include "tessera/ops/comparison.h"
#include "tessera/ops/detail/elementwise.h"
#include "tessera/ops/detail/reducing.h"
#include "tessera/ops/reductions.h"
#include "tessera/ops/unary.h"

namespace tessera {

using namespace detail;

namespace {

DTensor widened(const DTensor& x) { return as_type(x, compute_type(x.dtype())); }

/// A square root whose gradient is zero at zero, as that of a standard deviation is.
const MapDefinition kRoot("sqrt", MapOp::sqrt, elementwise_rule,
                          {{"y", [](At p) {
                              return where(p.y == 0, 0, p.g / (2 * where(p.y == 0, 1, p.y)));
                            }}});

/// The variance, or its root, from deviations: a sum of squares less a squared sum would cancel.
DTensor spread(std::string_view op, const DTensor& x, const DimList& list,
               const VarianceOptions& options, bool root) {
  const Composition steps(op);
  require_floating(op, x);
  const Dims dims = resolve(op, list, x.ndim());
  const double freedom =
      std::max(static_cast<double>(numel(pick(x.shape(), dims))) - options.correction, 0.0);
  const DTensor values = widened(with_nothing_pending(x));
  const DTensor deviations = values - row_total(ReduceOp::avg, values, dims);
  const DTensor variance =
      reduce(ReduceOp::sum, deviations * deviations, dims, options.keepdim, values.dtype()) /
      freedom;
  return as_type(root ? map(kRoot, {variance}, variance.dtype()) : variance, x.dtype());
}

struct Norm {
  Dims dims;
  double ord;

  void describe(AttributeWriter& writer) const {
    writer.for_kernel("dims", dims);
    writer.for_kernel("ord", ord);
  }
};

/// It keeps the dims, and gives the compute type.
const BuiltIn<Norm> kVectorNorm({
    .name = "vector_norm",
    .gradient = [](const OpBackward& backward, const Norm& a) -> Gradients {
      const DTensor x = backward.operand(0);
      const DTensor norm = backward.result();
      // Where it is flat, a harmless ratio keeps NaN out of a second gradient.
      const DTensor is_flat = a.ord == 2 ? norm == 0 : logical_or(x == 0, norm == 0);
      const DTensor ratio = widened(x) / where(norm == 0, 1, norm);
      const DTensor slope =
          a.ord == 2 ? ratio : sign(ratio) * pow(where(is_flat, 1, abs(ratio)), a.ord - 1);
      return {backward.grad() * where(is_flat, 0, slope)};
    },
    .composition = [](const Tensors& x, const Norm& a) -> Tensors {
      const DTensor values = widened(with_nothing_pending(x[0]));
      if (a.ord == 2) return {sqrt(row_total(ReduceOp::sum, values * values, a.dims))};
      return {pow(row_total(ReduceOp::sum, pow(abs(values), a.ord), a.dims), 1 / a.ord)};
    },
});

}  // namespace

DTensor var(const DTensor& x, const DimList& dims, const VarianceOptions& options) {
  return spread("var", x, dims, options, false);
}

DTensor stddev(const DTensor& x, const DimList& dims, const VarianceOptions& options) {
  return spread("stddev", x, dims, options, true);
}

DTensor vector_norm(const DTensor& x, const DimList& dims, const VectorNormOptions& options) {
  const Composition steps("vector_norm");
  require_floating("vector_norm", x);
  const Dims reduced = resolve("vector_norm", dims, x.ndim());
  const double ord = options.ord;
  if (std::isnan(ord)) fail("vector_norm: ord is NaN");
  if (std::isinf(ord)) {
    require_elements("vector_norm", x, reduced);
    return (ord > 0 ? amax : amin)(abs(x), reduced, {.keepdim = options.keepdim});
  }
  if (ord == 0) {
    return sum(abs(sign(x)) + to(isnan(x), x.dtype()), reduced, {.keepdim = options.keepdim});
  }
  if (ord == 1) return sum(abs(x), reduced, {.keepdim = options.keepdim});
  return as_type(as_asked(kVectorNorm({x}, {reduced, ord}), reduced, options.keepdim), x.dtype());
}

}  // namespace tessera
