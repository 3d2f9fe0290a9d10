#include "tessera/tessera.h"

#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

RANKS_TEST("draws inside SynchronizedDraws are those outside it, and make no collective") {
  on_ranks({1, 3, 4}, [](World& world) {
    const DeviceMesh mesh(world, {world.size()});
    const auto last_collective = [&] {
      const std::vector<FlightEntry> entries = world.flight_recorder().entries();
      return entries.empty() ? 0 : entries.back().sequence;
    };
    const auto drawn = [&](bool in_scope) {
      manual_seed(5);
      // The scope brings the others up to this rank's count, as a draw would.
      if (world.rank() == 0) rand({2}, mesh.local());
      const DTensor x = ones({1, 1, 5, 2}, mesh, {Shard(3)}).requires_grad();
      std::optional<SynchronizedDraws> scope;
      if (in_scope) scope.emplace(mesh);
      const auto before = last_collective();
      const DTensor y = recompute(
          [](const std::vector<DTensor>& in) { return dropout(dropout(in[0], 0.3), 0.2); }, {x});
      if (in_scope) CHECK_EQ(last_collective(), before);
      backward(sum(y));
      scope.reset();
      return (x.grad() + y + randn_like(x)).full_tensor().local();
    };
    CHECK(identical(drawn(true), drawn(false)));
  });
}

TEST_CASE("SynchronizedDraws refuses what could let the ranks drift apart") {
  simulate(4, [](World& world) {
    const DeviceMesh mesh(world, {{"dp", 2}, {"tp", 2}});
    manual_seed(world.rank());
    CHECK_ERROR(SynchronizedDraws{mesh}, "SynchronizedDraws", "different seeds");
    manual_seed(1);
    {
      const SynchronizedDraws scope(mesh);
      const SynchronizedDraws nested(mesh);
      CHECK_ERROR(rand({2}, mesh["tp"]), "rand", "inside SynchronizedDraws", "whole mesh");
      CHECK_ERROR(manual_seed(2), "manual_seed", "before the scope");
      if (world.rank() == 2) rand({2}, mesh);
    }
    CHECK_ERROR(rand({2}, mesh), "made 0 and 1 draws");
    CHECK_EQ(rand({2}, mesh).numel(), 2);
  });
}

}  // namespace
}  // namespace tessera::testing
