#include "tessera/ops/sorting.h"

#include "tessera/dtensor/detail/composition.h"
#include "tessera/ops/comparison.h"
#include "tessera/ops/detail/reducing.h"
#include "tessera/ops/detail/scattering.h"
#include "tessera/ops/factories.h"
#include "tessera/ops/indexing.h"
#include "tessera/ops/shapes.h"

namespace tessera {
namespace {

using namespace detail;

/// The attributes are the dim and how many to keep.
const Op kSort("sort", [](const Signature& call) {
  const auto sorted = static_cast<int>(call.attributes[0]);
  Rule rule;
  Rule::Term term;
  for (int dim = 0; dim < call.shapes[0].size(); ++dim) {
    term.emplace_back(dim == sorted ? rule.whole(call.shapes[0][dim])
                                    : rule.free(call.shapes[0][dim]));
  }
  rule.operand(term);
  term[sorted] = rule.whole(call.attributes[1]);
  return rule.result(term, call.dtypes[0]).result(term, DType::int64);
});

ValuesAndIndices first_sorted(const DTensor& x, int dim, int64_t count, bool descending) {
  const Call call(kSort, {x}, {dim, count});
  const Tensor order = local::sort(call[0], dim, count, descending);
  return {call.wrap(local::gather(call[0], dim, order), 0), call.wrap(order, 1)};
}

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

ValuesAndIndices best(const DTensor& x, int dim, int64_t count, bool descending) {
  if (x.layout().cut_dims(dim).empty() || count == x.shape()[dim]) {
    return first_sorted(x, dim, count, descending);
  }
  const ValuesAndIndices all = candidates(with_nothing_pending(x), dim, count, descending);
  // In the order of their indices first, so that ties fall as on one device.
  const ValuesAndIndices by_index = first_sorted(all.indices, dim, all.indices.shape()[dim], false);
  const ValuesAndIndices chosen =
      first_sorted(gather(all.values, dim, by_index.indices), dim, count, descending);
  return {chosen.values, gather(by_index.values, dim, chosen.indices)};
}

ValuesAndIndices ranked(std::string_view op, const DTensor& x, int dim,
                        std::optional<int64_t> count, bool descending) {
  const Composition steps(op);
  dim = wrap_dim(op, dim, std::max(x.ndim(), 1));
  const DTensor rows = x.ndim() == 0 ? unsqueeze(x, 0) : x;
  const int64_t k = count.value_or(rows.shape()[dim]);
  if (k < 0 || k > rows.shape()[dim]) {
    fail("{}: k is {}, but dim {} has {} elements", op, k, dim, rows.shape()[dim]);
  }
  ValuesAndIndices result = unrecorded([&] { return best(rows, dim, k, descending); });
  if (should_record({rows})) {
    record(op, {result.values}, {rows},
           [dim, like = like_dim(rows, dim),
            index = SavedTensor(result.indices)](const Backward& backward) {
             return Gradients{scatter_into_zeros(like, dim, index.get(), backward.grad())};
           });
  }
  if (x.ndim() == 0) return {squeeze(result.values), squeeze(result.indices)};
  return result;
}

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

DTensor argsort(const DTensor& x, int dim, const SortOptions& options) {
  return ranked("argsort", x, dim, {}, options.descending).indices;
}

}  // namespace tessera
