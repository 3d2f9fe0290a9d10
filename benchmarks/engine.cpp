// Dispatch, redistribution and planning.

#include "tessera/placements/detail/overlaps.h"
#include "tessera/tessera.h"

#include "benchmarks/workloads.h"

namespace tessera::benchmarks {
namespace {

double moving(World& world, int64_t side, const Placement& source, const Placement& target,
              int inner) {
  const DeviceMesh mesh(world, {-1});
  const DTensor x = source.partial() ? from_local(randn({side, side}, mesh).local(), mesh, {source})
                                     : randn({side, side}, mesh, {source});
  return median_seconds(
      world, [&] { x.redistribute({target}).local(); }, inner);
}

}  // namespace

double dispatch(World& world) {
  const DeviceMesh mesh(world, {-1});
  const DTensor a = randn({8, 8}, mesh, {Shard(0)});
  const DTensor b = randn({8, 8}, mesh, {Shard(0)});
  return median_seconds(
      world, [&] { a + b; }, 2000);
}

double all_reduce_4k(World& world) { return moving(world, 32, Partial(), Replicate(), 200); }
double all_reduce_16m(World& world) { return moving(world, 2048, Partial(), Replicate(), 5); }
double reduce_scatter_16m(World& world) { return moving(world, 2048, Partial(), Shard(0), 5); }
double all_gather_16m(World& world) { return moving(world, 2048, Shard(0), Replicate(), 5); }
double all_to_all_16m(World& world) { return moving(world, 2048, Shard(0), Shard(1), 5); }

double plan_transposition(World& world) {
  // The share of one rank among 16,384: the plan, then its peers and what goes to each. A new shape
  // each time keeps every layout and plan out of the caches.
  const Shape mesh = {128, 128};
  const Coordinate at = {37, 90};
  const Links links = Links::filled(2, cost_model().between_hosts);
  int64_t side = 100'000;
  return median_seconds(world, [&] {
    ++side;
    const Layout source({side, side + 1000}, mesh, {Shard(0), Shard(1)});
    const Layout target({side, side + 1000}, mesh, {Shard(1), Shard(0)});
    const MeshDims dims =
        plan_redistribution(source, target, DType::float32, links).steps.at(0).dims;
    if (detail::overlaps(target, source.indices(at), at, dims).empty() ||
        detail::overlaps(source, target.indices(at), at, dims).empty()) {
      throw Error("plan_transposition: the rank found no peers");
    }
  });
}

}  // namespace tessera::benchmarks
