#include "tessera/dtensor/distribute.h"

#include "tests/support/testing.h"

using namespace tessera;
using namespace tessera::testing;

RANKS_TEST("a tensor that is spread and gathered again is unchanged") {
  on_ranks({4}, [](World& world) {
    const DeviceMesh mesh(world, {{"dp", -1}, {"tp", 2}});
    const Tensor whole = iota({5, 3});
    const DTensor x =
        distribute_tensor(world.rank() == 0 ? whole : Tensor(), mesh, {Shard(0), Shard(1)});
    CHECK(x.local().shape() == Shape{world.rank() < 2 ? 3 : 2, world.rank() % 2 == 0 ? 2 : 1});
    CHECK(identical(x.redistribute({Partial(), Shard(0)}).full_tensor().local(), whole));
  });
}
