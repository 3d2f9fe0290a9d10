#include "tessera/ops/sorting.h"

#include "tessera/dtensor/detail/composition.h"
#include "tessera/ops/comparison.h"
#include "tessera/ops/detail/reducing.h"
#include "tessera/ops/detail/sample_sort.h"
#include "tessera/ops/detail/scattering.h"
#include "tessera/ops/factories.h"
#include "tessera/ops/indexing.h"
#include "tessera/ops/shapes.h"

namespace tessera {
namespace {

using namespace detail;

struct Ranking {
  int dim;
  /// How many to keep.
  int64_t count;
  bool descending;

  void describe(AttributeWriter& writer) const {
    writer.for_rule("dim", dim);
    writer.for_rule("count", count);
    writer.for_kernel("descending", descending);
  }
};

/// An op that gives values and their indices.
OpDefinition<Ranking>::Parts ranking_op(std::string_view name,
                                        Tensors (*composition)(const Tensors&, const Ranking&)) {
  return {
      .name = name,
      .rule = [](const Signature& call) -> Rule {
        const auto sorted = attribute_as<int>(call, 0);
        Rule rule;
        Rule::Term term = with_whole_dims(rule, call.shapes[0], {sorted});
        rule.operand(term);
        term[sorted] = rule.whole(call.attributes[1]);
        return rule.result(term, call.dtypes[0]).result(term, DType::int64);
      },
      .kernel = [](const Call& call, const Ranking& a) -> OpShards {
        const Tensor order = local::sort(call[0], a.dim, a.count, a.descending);
        return {local::gather(call[0], a.dim, order), order};
      },
      .gradient = [](const OpBackward& backward, const Ranking& a) -> Gradients {
        if (a.count == backward.shape(0)[a.dim])
          return {unsort(backward.grad(), backward.result(1), a.dim)};
        return {scatter_into_zeros(like(backward.like(0), a.dim), a.dim, backward.result(1),
                                   backward.grad())};
      },
      .uses = {{.results = {1}}},
      .composition = composition,
  };
}

const BuiltIn<Ranking> kSort(ranking_op("sort", [](const Tensors& x, const Ranking& a) -> Tensors {
  const ValuesAndIndices sorted = sort_across_ranks(x[0], a.dim, a.descending);
  return {sorted.values, sorted.indices};
}));

/// It gathers a cut dim, which is quickest for a few candidates.
const BuiltIn<Ranking> kSortGathered(ranking_op("sort", nullptr));

/// Each rank's own best `count` with their global indices, side by side along `dim`.
ValuesAndIndices candidates(const DTensor& x, int dim, int64_t count, bool descending) {
  const DeviceMesh& mesh = x.mesh();
  const DimLayout& cut = x.layout().dims()[dim];
  std::vector<DimLayout> dims = x.layout().dims();
  dims[dim] = cut.with_pieces_of_at_most(count);
  const Layout layout(mesh.shape(), std::move(dims), {});
  const Tensor& shard = state_of(x).shard;
  const Tensor order = local::sort(shard, dim, std::min(count, shard.shape()[dim]), descending);
  const Tensor held = local::index_tensor(cut.indices(grid_of(mesh).at), shard.device());
  return {wrap(local::gather(shard, dim, order), mesh, layout),
          wrap(local::gather(held, 0, order.reshape({order.numel()})).reshape(order.shape()), mesh,
               layout)};
}

Tensors best_of_candidates(const Tensors& x, const Ranking& a) {
  const ValuesAndIndices all = candidates(with_nothing_pending(x[0]), a.dim, a.count, a.descending);
  // In the order of their indices first, so that ties fall as on one device.
  const Tensors by_index =
      kSortGathered.apply({all.indices}, {a.dim, all.indices.shape()[a.dim], false});
  const Tensors chosen = kSortGathered.apply({gather(all.values, a.dim, by_index[1])}, a);
  return {chosen[0], gather(by_index[0], a.dim, chosen[1])};
}

const BuiltIn<Ranking> kTopk(ranking_op("topk", best_of_candidates));

ValuesAndIndices ranked(std::string_view op, const DTensor& x, int dim,
                        std::optional<int64_t> count, bool descending) {
  const Composition steps(op);
  dim = wrap_dim(op, dim, std::max(x.ndim(), 1));
  const DTensor rows = x.ndim() == 0 ? unsqueeze(x, 0) : x;
  const int64_t k = count.value_or(rows.shape()[dim]);
  if (k < 0 || k > rows.shape()[dim]) {
    fail("{}: k is {}, but dim {} has {} elements", op, k, dim, rows.shape()[dim]);
  }
  const Tensors result =
      (k == rows.shape()[dim] ? kSort : kTopk).apply({rows}, {dim, k, descending});
  if (x.ndim() == 0) return {squeeze(result[0]), squeeze(result[1])};
  return {result[0], result[1]};
}

struct Searching {
  bool right;

  void describe(AttributeWriter& writer) const { writer.for_kernel("right", right); }
};

/// A place is a count of elements, so the pieces of a cut row each give a term of it.
const BuiltIn<Searching> kSearch({
    .name = "searchsorted",
    .rule = [](const Signature& call) -> Rule {
      Rule rule;
      const int64_t extent = call.shapes[0].back();
      const Rule::Term values = rule.free(call.shapes[1]);
      Rule::Term sorted(values.begin(), values.begin() + call.shapes[0].size() - 1);
      sorted.emplace_back(rule.reduced(extent));
      return rule.operand(sorted)
          .operand(values)
          .result(values, DType::int64)
          .work(64.0 / static_cast<double>(std::max<int64_t>(extent, 1)));
    },
    .kernel =
        [](const Call& call, const Searching& a) {
          return local::search(call[0], call[1], {.after_equal = a.right});
        },
});

/// The lowest index of an extreme, with the dim kept.
DTensor first_extreme(std::string_view name, ReduceOp op, const DTensor& x, int dim) {
  require_elements(name, x, {dim});
  const NoGrad scope;
  const DTensor values = with_nothing_pending(x);
  DTensor found = values == reduce(op, values, {dim}, true, x.dtype());
  if (is_floating(x.dtype())) found = logical_or(found, isnan(values));
  const DTensor indices = where(found, along(arange_like(x, dim), dim, x.ndim()), x.shape()[dim]);
  return reduce(ReduceOp::min, indices, {dim}, true, DType::int64);
}

DTensor arg_extreme(std::string_view name, ReduceOp op, const DTensor& x, std::optional<int> dim,
                    bool keepdim) {
  const Composition steps(name);
  const Dims dims = resolve(name, dim ? DimList(*dim) : DimList(), x.ndim());
  if (dims.size() == 1) return as_asked(first_extreme(name, op, x, dims[0]), dims, keepdim);
  return reshape(first_extreme(name, op, flatten(x), 0), Shape::filled(keepdim ? x.ndim() : 0, 1));
}

ValuesAndIndices extreme(std::string_view name, ReduceOp op, const DTensor& x, int dim,
                         bool keepdim) {
  const Composition steps(name);
  const Dims dims = resolve(name, dim, x.ndim());
  if (dims.empty()) return {reshape(x, {}), zeros_like(x, {.dtype = DType::int64})};
  const DTensor indices = with_nothing_pending(first_extreme(name, op, x, dims[0]));
  return {as_asked(gather(x, dims[0], indices), dims, keepdim), as_asked(indices, dims, keepdim)};
}

}  // namespace

DTensor argmax(const DTensor& x, std::optional<int> dim, const ReduceOptions& options) {
  return arg_extreme("argmax", ReduceOp::max, x, dim, options.keepdim);
}

DTensor argmin(const DTensor& x, std::optional<int> dim, const ReduceOptions& options) {
  return arg_extreme("argmin", ReduceOp::min, x, dim, options.keepdim);
}

ValuesAndIndices max(const DTensor& x, int dim, const ReduceOptions& options) {
  return extreme("max", ReduceOp::max, x, dim, options.keepdim);
}

ValuesAndIndices min(const DTensor& x, int dim, const ReduceOptions& options) {
  return extreme("min", ReduceOp::min, x, dim, options.keepdim);
}

ValuesAndIndices topk(const DTensor& x, int64_t k, int dim, const TopkOptions& options) {
  return ranked("topk", x, dim, k, options.largest);
}

ValuesAndIndices sort(const DTensor& x, int dim, const SortOptions& options) {
  return ranked("sort", x, dim, {}, options.descending);
}

DTensor searchsorted(const DTensor& sorted, const DTensor& values, const SearchOptions& options) {
  const Composition steps("searchsorted");
  const int last = sorted.ndim() - 1;
  if (last < 0 || (last > 0 && (values.ndim() != sorted.ndim() ||
                                values.shape().slice(0, last) != sorted.shape().slice(0, last)))) {
    fail(
        "searchsorted: the sorted tensor has the shape {} and the values {}; it must have one dim, "
        "or differ from them only in the last",
        sorted.shape(), values.shape());
  }
  const DType dtype = promote_types(sorted.dtype(), values.dtype());
  const NoGrad scope;
  return kSearch({as_type(sorted, dtype), as_type(values, dtype)}, {options.right});
}

DTensor argsort(const DTensor& x, int dim, const SortOptions& options) {
  return ranked("argsort", x, dim, {}, options.descending).indices;
}

}  // namespace tessera
