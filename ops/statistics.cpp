#include "tessera/ops/statistics.h"

#include <cmath>
#include <limits>

#include "tessera/dtensor/detail/composition.h"
#include "tessera/ops/binary.h"
#include "tessera/ops/comparison.h"
#include "tessera/ops/detail/elementwise.h"
#include "tessera/ops/detail/reducing.h"
#include "tessera/ops/factories.h"
#include "tessera/ops/indexing.h"
#include "tessera/ops/reductions.h"
#include "tessera/ops/shapes.h"
#include "tessera/ops/slicing.h"
#include "tessera/ops/sorting.h"
#include "tessera/ops/unary.h"

namespace tessera {

using namespace detail;

namespace {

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

/// With the dim kept.
DTensor index_of_median(const DTensor& x, int dim) {
  const NoGrad scope;
  const DTensor values = with_nothing_pending(x);
  const DTensor middle = narrow(argsort(values, dim), dim, (x.shape()[dim] - 1) / 2, 1);
  if (!is_floating(x.dtype())) return middle;
  const DTensor has_nan = any(isnan(values), dim, {.keepdim = true});
  return where(has_nan, argmax(values, dim, {.keepdim = true}), middle);
}

const BuiltIn<> kMedianOfAll({
    .name = "median",
    .gradient = [](const OpBackward& backward, NoAttributes) -> Gradients {
      const DTensor x = backward.operand(0);
      const DTensor ties = logical_or(x == backward.result(), isnan(x));
      return {where(ties, backward.grad() / sum(ties), 0)};
    },
    .composition = [](const Tensors& x, NoAttributes) -> Tensors {
      return {median(flatten(x[0]), 0).values};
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

DTensor normalize(const DTensor& x, const NormalizeOptions& options) {
  const Composition steps("normalize");
  require_floating("normalize", x);
  const Dims dims = resolve("normalize", options.dim, x.ndim());
  const DTensor values = widened(with_nothing_pending(x));
  const DTensor norm = vector_norm(values, dims, {.ord = options.p, .keepdim = true});
  return as_type(values / clamp(norm, {.min = options.eps}), x.dtype());
}

DTensor cosine_similarity(const DTensor& a, const DTensor& b,
                          const CosineSimilarityOptions& options) {
  constexpr std::string_view kName = "cosine_similarity";
  const Composition steps(kName);
  const DType dtype = result_type({a, b});
  if (!is_floating(dtype)) require_floating(kName, a);
  const Shape shape = broadcast_shapes(kName, a.shape(), b.shape());
  const Dims dims = resolve(kName, options.dim, shape.size());
  const auto unit = [&](const DTensor& x) {
    // Only the dim itself is broadcast, so that a norm is not taken again for each partner.
    Shape own = broadcast_shapes(kName, x.shape(), Shape::filled(shape.size(), 1));
    for (const int dim : dims) own[dim] = shape[dim];
    const DTensor values = expand(as_type(with_nothing_pending(x), compute_type(dtype)), own);
    const DTensor norm = vector_norm(values, dims, {.keepdim = true});
    // As in PyTorch, a norm that is raised to eps keeps its gradient.
    return values / where(norm < options.eps, norm - norm.detach() + options.eps, norm);
  };
  const DTensor first = unit(a);
  return as_type(sum(first * unit(b), dims), dtype);
}

ValuesAndIndices median(const DTensor& x, int dim, const ReduceOptions& options) {
  const Composition steps("median");
  const Dims dims = resolve("median", dim, x.ndim());
  if (dims.empty()) return {reshape(x, {}), zeros_like(x, {.dtype = DType::int64})};
  require_elements("median", x, dims);
  const DTensor indices = index_of_median(x, dims[0]);
  return {as_asked(gather(x, dims[0], indices), dims, options.keepdim),
          as_asked(indices, dims, options.keepdim)};
}

DTensor median(const DTensor& x) {
  if (x.numel() > 0) return kMedianOfAll({x});
  if (!is_floating(x.dtype())) require_elements("median", x, all_dims(x.ndim()));
  return sum(x) + std::numeric_limits<double>::quiet_NaN();
}

}  // namespace tessera
