// From a plan to one rank's route.

#include "tessera/dtensor/detail/route.h"

#include "tessera/base/detail/bounded_cache.h"
#include "tessera/base/detail/format.h"
#include "tessera/base/rank_context.h"
#include "tessera/dtensor/detail/tensor_state.h"
#include "tessera/mesh/detail/common_mesh.h"
#include "tessera/placements/detail/overlaps.h"

namespace tessera::detail {
namespace {

using Kind = RedistributionStep::Kind;

void describe_make_partial(Route::Step& step, const Layout& source, const Layout& target,
                           const DeviceMesh& mesh) {
  const Pending& from = source.pending();
  const Pending& to = target.pending();
  if (source.dims() != target.dims()) {
    step.padded =
        positions_of(target.indices(mesh.coordinate()), source.indices(mesh.coordinate()));
  }
  step.op = to.op;
  if (!from.empty() && from.op != to.op) {
    const auto terms = static_cast<double>(group_size(mesh.shape(), from.dims));
    step.scale = to.op == ReduceOp::avg ? terms : 1 / terms;
  }
  // The mean, maximum or minimum of replicas is their value. Of a sum or product one rank keeps it.
  for (const int dim : (to.dims - from.dims - source.cut_dims()).list()) {
    if (mesh.coordinate()[dim] != 0) {
      step.holds_identity = to.op == ReduceOp::sum || to.op == ReduceOp::prod;
    }
  }
}

Route::Step local_part(const RedistributionStep& planned, const DeviceMesh& mesh) {
  const Layout& from = planned.from;
  const Layout& to = planned.to;
  const Coordinate& at = mesh.coordinate();
  Route::Step step{planned.kind, to.local_shape(at), to.shape(), mix(from.hash(), to.hash()),
                   from.pending().op};
  if (!planned.dims.empty()) step.group = mesh.communicator(planned.dims);
  const auto transfers = [&](const Layout& theirs, const Layout& own) {
    std::vector<Route::Transfer> all;
    for (Overlap& overlap : overlaps(theirs, own.indices(at), at, planned.dims)) {
      all.push_back(
          {position_along(mesh.shape(), planned.dims, overlap.at), std::move(overlap.positions)});
    }
    return all;
  };
  switch (planned.kind) {
    case Kind::slice:
      step.kept = positions_of(from.indices(at), to.indices(at));
      break;
    case Kind::make_partial:
      describe_make_partial(step, from, to, mesh);
      break;
    case Kind::all_reduce:
      break;
    case Kind::reduce_scatter:
      step.sends = transfers(to, from);
      break;
    case Kind::all_gather:
    case Kind::all_to_all:
      step.sends = transfers(to, from);
      step.receives = transfers(from, to);
      break;
  }
  return step;
}

std::optional<Route::Reduction> find_reduction(const RedistributionPlan& plan,
                                               const DeviceMesh& mesh, const Layout& source) {
  const auto is_part = [&](const Layout& layout) {
    return std::ranges::equal(source.dims(), layout.dims(), &DimLayout::contains);
  };
  std::optional<Route::Reduction> found;
  for (size_t i = 0; i < plan.steps.size(); ++i) {
    const Layout& layout = plan.steps[i].to;
    if (!source.pending().dims.contains(plan.steps[i].dims)) break;
    if (!layout.pending().empty() || !is_part(layout)) continue;
    const Coordinate& at = grid_of(mesh).at;
    found = {i + 1, mesh, layout, layout.dims() == source.dims(),
             positions_of(source.indices(at), layout.indices(at))};
    if (found->is_total) break;
  }
  return found;
}

void add_steps(Route& route, const DeviceMesh& mesh, const Layout& source, const Layout& target) {
  const RedistributionPlan plan = plan_redistribution(source, target, route.dtype, mesh.links());
  route.communicates = route.communicates || plan.communicates();
  route.bytes += plan.bytes();
  // Nothing of an empty tensor needs moving, and its layouts need not nest.
  const bool runs = mesh.is_member() && numel(source.shape()) > 0;
  if (!source.pending().empty()) {
    route.reduction = find_reduction(plan, mesh, source);
    if (route.reduction && !runs) route.reduction->steps = 0;
  }
  if (!runs) return;
  for (const RedistributionStep& planned : plan.steps) {
    route.steps.push_back(local_part(planned, mesh));
  }
}

Route make_route(Route route) {
  const DeviceMesh& from = route.source_mesh;
  const DeviceMesh& to = route.target_mesh;
  if (from.world() != to.world() || from.device() != to.device()) {
    fail("redistribute: {} and {} must be of one world and on one kind of device", from, to);
  }
  if (const std::optional<DeviceMesh> common = common_mesh(from, to)) {
    add_steps(route, *common, lift(route.source, from, *common), lift(route.target, to, *common));
    return route;
  }
  add_steps(route, from, route.source, route.source.reduced());
  route.communicates = true;
  // An empty tensor takes the step too: a rank outside its mesh may only believe that it is empty.
  if (from.is_member() || to.is_member()) {
    route.steps.push_back(
        step_between_meshes(from, route.source.reduced(), to, route.target.reduced()));
  }
  add_steps(route, to, route.target.reduced(), route.target);
  return route;
}

}  // namespace

std::shared_ptr<const Route> find_route(const DeviceMesh& source_mesh, const Layout& source,
                                        const DeviceMesh& target_mesh, const Layout& target,
                                        DType dtype) {
  const CacheKey key = {key_of(&MeshState::of(source_mesh)), key_of(source.identity()),
                        key_of(&MeshState::of(target_mesh)), key_of(target.identity()),
                        static_cast<uint64_t>(dtype),        cost_model_version()};
  return RankContext::current().state<BoundedCache<Route>>().get(key, [&] {
    return make_route({source_mesh, target_mesh, source, target, dtype});
  });
}

}  // namespace tessera::detail
