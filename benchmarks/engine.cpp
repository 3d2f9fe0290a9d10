// Dispatch, planning and the simulator.

#include "tessera/placements/detail/overlaps.h"
#include "tessera/tessera.h"

#include "benchmarks/workloads.h"

namespace tessera::benchmarks {
namespace {

Result dispatch(const Bench& bench) {
  const DeviceMesh mesh = bench.mesh();
  const DTensor a = randn({8, 8}, mesh, {Shard(0)});
  const DTensor b = randn({8, 8}, mesh, {Shard(0)});
  return {bench.median_seconds([&] { a + b; }, 2000)};
}

/// Forward and backward. Of `parts` squared ranks, each would have the share that this mesh has.
std::function<void()> mlp_step(const DeviceMesh& mesh, int64_t parts) {
  const auto drawn = [&](const Shape& shape, const Placements& placements) {
    return randn(shape, mesh, placements) * 0.05;
  };
  const DTensor x = drawn({64 / parts, 64}, {Shard(0), Replicate()});
  const DTensor up = drawn({64, 128 / parts}, {Replicate(), Shard(1)}).requires_grad();
  const DTensor down = drawn({128 / parts, 64}, {Replicate(), Shard(0)}).requires_grad();
  return [=] {
    backward(mean(square(matmul(gelu(matmul(x, up)), down))));
    up.zero_grad();
    down.zero_grad();
  };
}

Result simulated_mlp(const Bench& bench) {
  // Several steps to a round, since the ranks take turns and so the timing's barrier falls inside
  // it.
  const auto prepare = [](const DeviceMesh& mesh) { return mlp_step(mesh, 1); };
  return {bench.median_seconds_simulated({8, 8}, prepare, 10)};
}

/// What the 64 ranks would take if each worked on its shards alone.
Result mlp_without_collectives(const Bench& bench) {
  const DeviceMesh own(bench.world, Shape{1, 1}, {{bench.world.rank()}, bench.device});
  return {64 * bench.median_seconds(mlp_step(own, 8), 64)};
}

/// The ranks take turns, so the time over their number is one rank's, with its share of the moving.
auto ill_matched_matmul(bool new_shapes) {
  return [=](const Bench& bench) -> Result {
    const Shape shape = {2, 2, 2, 2};
    const auto prepare = [=](const DeviceMesh& mesh) {
      std::vector<std::pair<DTensor, DTensor>> pairs;
      for (int64_t n = 1; n <= 4; ++n) {
        const DTensor a = randn({4, new_shapes ? 4 * n : 8, 16}, mesh,
                                {Shard(0), Shard(1), Shard(2), Replicate()});
        pairs.emplace_back(a,
                           randn({4, 16, 16}, mesh, {Replicate(), Shard(2), Shard(0), Shard(1)}));
      }
      return [pairs]() mutable {
        matmul(pairs.back().first, pairs.back().second);
        pairs.pop_back();
      };
    };
    return {bench.median_seconds_simulated(shape, prepare) / static_cast<double>(numel(shape))};
  };
}

Result plan_transposition(const Bench& bench) {
  // The share of one rank among 16,384: the plan, then its peers and what goes to each. A new shape
  // each time keeps every layout and plan out of the caches.
  const Shape mesh = {128, 128};
  const Coordinate at = {37, 90};
  const Links links = Links::filled(2, cost_model().between_hosts);
  int64_t side = 100'000;
  return {bench.median_seconds([&] {
    ++side;
    const Layout source({side, side + 1000}, mesh, {Shard(0), Shard(1)});
    const Layout target({side, side + 1000}, mesh, {Shard(1), Shard(0)});
    const MeshDimSet dims =
        plan_redistribution(source, target, DType::float32, links).steps.at(0).dims;
    if (detail::overlaps(target, source.indices(at), at, dims).empty() ||
        detail::overlaps(source, target.indices(at), at, dims).empty()) {
      throw Error("plan_transposition: the rank found no peers");
    }
  })};
}

}  // namespace

Workloads engine_workloads() {
  return {{"dispatch", dispatch},
          {"simulate", simulated_mlp},
          {"floor_simulate", mlp_without_collectives},
          {"first_plan", ill_matched_matmul(true)},
          {"floor_first_plan", ill_matched_matmul(false)},
          {"plan_transposition", plan_transposition}};
}

}  // namespace tessera::benchmarks
