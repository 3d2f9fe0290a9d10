#include "tessera/placements/detail/moves.h"

#include "tessera/placements/detail/overlaps.h"

namespace tessera::detail {
namespace {

using Kind = RedistributionStep::Kind;

bool adds(ReduceOp op) { return op == ReduceOp::sum || op == ReduceOp::avg; }

Pending without(const Pending& pending, MeshDimSet dims) {
  return {pending.dims - dims, pending.op};
}

/// The cuts of `target`, and within its pieces those that `source` has along `padded`.
///
/// On a mesh [2, 2], from [Shard(0), Replicate] to [Partial, Shard(0)] of 8 indices, the rank at
/// (i, j) gets what half i has in common with half j. So nothing has to move.
DimLayout cut_further(const DimLayout& target, const DimLayout& source, MeshDimSet padded,
                      const Shape& mesh) {
  const MeshDimSet added = source.mesh_dims() & padded;
  if (added.empty()) return target;
  const MeshDimSet all = target.mesh_dims() | added;
  DimLayout kept = source.keeping(all);
  if (kept.mesh_dims() == all && target.contains(kept)) return kept;
  kept = source.keeping(added);
  return {mesh, target.extent(), all,
          [&](const Coordinate& at) { return intersect(target.indices(at), kept.indices(at)); }};
}

}  // namespace

Moves::Moves(const Layout& source, const Layout& target, DType dtype, const Links& links)
    : target_(target), dtype_(dtype), links_(links) {
  const Pending& have = source.pending();
  const Pending& want = target.pending();
  const bool carries_over = have.op == want.op || (adds(have.op) && adds(want.op));
  const Pending kept{carries_over ? have.dims & want.dims : MeshDimSet(), have.op};
  goal_ = want.empty() || kept == want ? target : target.with_pending(kept);
  // A mean has no identity to pad with, and scaling a shard up in its place could overflow.
  const MeshDimSet padded = want.dims & source.cut_dims();
  if (padded.empty() || want.op == ReduceOp::avg || numel(source.shape()) == 0) return;
  std::vector<DimLayout> dims;
  dims.reserve(target.ndim());
  for (int dim = 0; dim < target.ndim(); ++dim) {
    dims.push_back(
        cut_further(target.dims()[dim], source.dims()[dim], padded, target.mesh_shape()));
  }
  goal_ = {target.mesh_shape(), std::move(dims), kept};
}

std::vector<Moves::Step> Moves::from(const Layout& layout) const {
  const MeshDimSet open = unreduced(layout);
  if (open.empty()) return {exchange(layout, goal_)};
  std::vector<Step> steps = {greedy(layout)};
  std::vector<MeshDimSet> groups = {open};
  for (const int dim : open.size() > 1 ? open.list() : Dims())
    groups.push_back(MeshDimSet::of(dim));
  for (const MeshDimSet group : groups) {
    steps.push_back(all_reduce(layout, group));
    if (layout.ndim() > 0) steps.push_back(reduce_scatter(layout, group));
  }
  for (const int dim : sliceable(layout).list()) {
    steps.push_back(exchange(layout, refine(layout, MeshDimSet::of(dim))));
  }
  // Moving the terms first can turn what is left into a plain reduce-scatter.
  std::vector<DimLayout> dims;
  for (const DimLayout& dim : goal_.dims()) dims.push_back(dim.keeping(dim.mesh_dims() - open));
  steps.push_back(exchange(layout, {layout.mesh_shape(), std::move(dims), layout.pending()}));
  return steps;
}

Moves::Step Moves::greedy(const Layout& layout) const {
  const MeshDimSet open = unreduced(layout);
  if (open.empty()) return exchange(layout, goal_);
  if (const MeshDimSet dims = sliceable(layout); !dims.empty()) {
    return exchange(layout, refine(layout, dims));
  }
  const MeshDimSet scattered = open & goal_.cut_dims();
  return scattered.empty() ? all_reduce(layout, open) : reduce_scatter(layout, scattered);
}

RedistributionPlan Moves::finish(std::vector<Step> path) const {
  if (goal_ != target_) path.push_back({Kind::make_partial, goal_, target_, {}});
  return {std::move(path)};
}

MeshDimSet Moves::sliceable(const Layout& layout) const {
  return goal_.cut_dims() - layout.cut_dims() - layout.pending().dims;
}

Layout Moves::refine(const Layout& layout, MeshDimSet dims) const {
  const Shape& mesh = layout.mesh_shape();
  std::vector<DimLayout> refined = layout.dims();
  for (int dim = 0; dim < layout.ndim(); ++dim) {
    const MeshDimSet added = goal_.cut_dims(dim) & dims;
    if (added.empty()) continue;
    const MeshDimSet all = refined[dim].mesh_dims() | added;
    const DimLayout like_goal = goal_.dims()[dim].keeping(all);
    if (like_goal.mesh_dims() == all && refined[dim].contains(like_goal)) {
      refined[dim] = like_goal;
    } else {
      for (const int mesh_dim : added.list()) refined[dim] = refined[dim].cut_by(mesh, mesh_dim);
    }
  }
  const Coordinate first = origin(mesh);
  for (const int mesh_dim : (dims - goal_.cut_dims()).list()) {
    DimLayout& longest = *std::ranges::max_element(
        refined,
        [&](const DimLayout& a, const DimLayout& b) { return a.size(first) < b.size(first); });
    longest = longest.cut_by(mesh, mesh_dim);
  }
  return {mesh, std::move(refined), without(layout.pending(), dims)};
}

Moves::Step Moves::exchange(const Layout& layout, const Layout& next) const {
  const MeshDimSet dims = moving_dims(layout, next);
  if (dims.empty()) return {Kind::slice, layout, next, {}};
  const Kind kind = (dims & next.cut_dims()).empty() ? Kind::all_gather : Kind::all_to_all;
  return priced(kind, layout, next, dims, mean_lacking(layout, next));
}

Moves::Step Moves::all_reduce(const Layout& layout, MeshDimSet dims) const {
  const auto ranks = static_cast<double>(group_size(layout.mesh_shape(), dims));
  return priced(Kind::all_reduce, layout, layout.with_pending(without(layout.pending(), dims)),
                dims, 2 * (ranks - 1) / ranks * mean_held(layout));
}

Moves::Step Moves::reduce_scatter(const Layout& layout, MeshDimSet dims) const {
  const auto ranks = static_cast<double>(group_size(layout.mesh_shape(), dims));
  return priced(Kind::reduce_scatter, layout, refine(layout, dims), dims,
                (ranks - 1) / ranks * mean_held(layout));
}

Moves::Step Moves::priced(Kind kind, const Layout& from, const Layout& to, MeshDimSet dims,
                          double elements) const {
  const double bytes = elements * static_cast<double>(item_size(dtype_));
  return {kind, from, to, dims, bytes, transfer_seconds(links_, dims, bytes)};
}

}  // namespace tessera::detail
