#include "tessera/dtensor/detail/composition.h"
#include "tessera/ops/binary.h"
#include "tessera/ops/comparison.h"
#include "tessera/ops/detail/scattering.h"
#include "tessera/ops/factories.h"
#include "tessera/ops/indexing.h"
#include "tessera/ops/unary.h"

namespace tessera {
namespace {

using namespace detail;

/// How many true elements of `mask` go to each element of `x`.
DTensor count_by_index(const DTensor& x, int dim, const DTensor& index, const DTensor& mask) {
  return scattered(x, dim, index, to(mask, DType::int64), ReduceOp::sum);
}

struct Extreme {
  int dim;
  ReduceOp op;
  bool include_self;

  void describe(AttributeWriter& writer) const {
    writer.for_kernel("dim", dim);
    writer.for_kernel("op", op);
    writer.for_kernel("include_self", include_self);
  }
};

/// Of x, index and source. Ties share the gradient equally.
const BuiltIn<Extreme> kScatterExtreme({
    .name = "scatter_extreme",
    .gradient = [](const OpBackward& backward, const Extreme& a) -> Gradients {
      const DTensor index = backward.operand(1);
      const DTensor y = backward.result();
      const DTensor source_wins = backward.operand(2) == gather(y, a.dim, index);
      const DTensor winners = count_by_index(y, a.dim, index, source_wins);
      DTensor x_wins = backward.operand(0) == y;
      // An element that is left out holds the identity, with which an infinite source would tie.
      if (!a.include_self) x_wins = logical_and(x_wins, winners == 0);
      const DTensor share = backward.grad() / (winners + x_wins);
      return {share * x_wins, {}, gather(share, a.dim, index) * source_wins};
    },
    .composition = [](const Tensors& x, const Extreme& a) -> Tensors {
      return {(a.op == ReduceOp::max ? maximum : minimum)(
          x[0], scattered(x[0], a.dim, x[1], x[2], a.op))};
    },
});

/// The zeros among the factors are multiplied apart from the others, by sums that have the value
/// and the first two derivatives of their product.
DTensor product_by_index(const DTensor& x, int dim, const DTensor& index, const DTensor& source) {
  if (!should_record({source})) return scattered(x, dim, index, source, ReduceOp::prod);
  const DTensor is_zero = source == 0;
  const DTensor count = count_by_index(x, dim, index, is_zero);
  const DTensor zeros = where(is_zero, source, 0);
  const DTensor total = scattered(x, dim, index, zeros, ReduceOp::sum);
  const DTensor pair = (square(total) - scattered(x, dim, index, square(zeros), ReduceOp::sum)) / 2;
  return scattered(x, dim, index, where(is_zero, 1, source), ReduceOp::prod) *
         where(count == 0, 1, where(count == 1, total, where(count == 2, pair, 0)));
}

}  // namespace

DTensor scatter_reduce(const DTensor& x, int dim, const DTensor& index, const DTensor& source,
                       ReduceOp op, const ScatterReduceOptions& options) {
  const Composition steps("scatter_reduce");
  dim = wrap_dim("scatter_reduce", dim, x.ndim());
  const DTensor values = source_for("scatter_reduce", x, dim, index, source);
  check_range("scatter_reduce", index, x.shape()[dim]);
  DTensor count;
  DTensor own = x;
  if (op == ReduceOp::avg || !options.include_self) {
    count = with_nothing_pending(count_by_index(x, dim, index, ones_like(index)));
  }
  if (!options.include_self) own = masked_fill(x, count > 0, local::identity(op, x.dtype()));
  if (op == ReduceOp::max || op == ReduceOp::min)
    return kScatterExtreme({own, index, values}, {dim, op, options.include_self});
  if (op == ReduceOp::prod) return own * product_by_index(x, dim, index, values);
  if (op == ReduceOp::sum) return own + scattered(x, dim, index, values, op);
  const DType wide = compute_type(x.dtype());
  const DTensor total =
      as_type(own, wide) + scattered(x, dim, index, as_type(values, wide), ReduceOp::sum);
  count = options.include_self ? count + 1 : maximum(count, 1);
  return as_type(is_floating(wide) ? total / count : floor_divide(total, count), x.dtype());
}

}  // namespace tessera
