#include "tessera/dtensor/distribute.h"

#include "tests/support/testing.h"
#include "tests/support/traffic.h"

namespace tessera::testing {
namespace {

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

RANKS_TEST("only the source's data counts, and each rank receives just its shard") {
  on_ranks({3}, [](World& world) {
    const Traffic traffic;
    const DTensor x = distribute_tensor(Tensor::full({6}, world.rank()), DeviceMesh(world, {3}),
                                        {Shard(0)}, {.source = 2});
    CHECK(identical(x.local(), Tensor::full({2}, 2)));
    CHECK(traffic.bytes == (world.rank() == 2 ? 0 : 8));
  });
}

RANKS_TEST("each slice of a mesh spreads the tensor of its own first rank") {
  on_ranks({4}, [](World& world) {
    const DeviceMesh mesh(world, {{"dp", 2}, {"tp", 2}});
    const DTensor x = distribute_tensor(Tensor::full({}, world.rank()), mesh["tp"], {Replicate()});
    CHECK(x.item<int>() == 2 * mesh.coordinate("dp"));
  });
}

RANKS_TEST("cutting from its own copy needs no other rank") {
  on_ranks({2}, [](World& world) {
    if (world.rank() == 0) return;
    const DTensor x =
        distribute_tensor(iota({3}), DeviceMesh(world, {2}), {Shard(0)}, {.from_own_copy = true});
    CHECK(x.local().item<int>() == 2);
    CHECK(x.local_indices() == Selection{Runs::range(2, 3)});
  });
}

RANKS_TEST("a source that is missing or unlike the others is refused on every rank") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {2});
    const Tensor x = iota({4});
    CHECK_ERROR(distribute_tensor(world.rank() == 0 ? Tensor() : x, mesh, {Shard(0)}),
                "the source, rank 0", "undefined");
    CHECK_ERROR(distribute_tensor(iota({4 + world.rank()}), mesh, {Shard(0)}), "float32[4]",
                "rank 1 passes float32[5]");
    CHECK_ERROR(distribute_tensor(x, mesh, {Shard(0)}, {.source = 2}), "rank 2", "not in");
    CHECK_ERROR(distribute_tensor(x, mesh, {Shard(0)}, {.source = 1, .from_own_copy = true}),
                "either");
    CHECK_ERROR(distribute_tensor(x, mesh, {Shard(2)}), "distribute_tensor", "Shard(2)");
  });
}

RANKS_TEST("shards_of shows every shard on every rank, by position in the mesh") {
  on_ranks({3}, [](World& world) {
    const DeviceMesh mesh(world, {3}, {.ranks = {2, 0, 1}});
    const LocalTensor shards = shards_of(distribute_tensor(iota({2, 2}), mesh, {Shard(1)}));
    CHECK(to_string(shards) ==
          "rank 0: float32[2, 1]\n[[0.],\n [2.]]\n"
          "rank 1: float32[2, 1]\n[[1.],\n [3.]]\n"
          "rank 2: float32[2, 0] []\n");
    CHECK(shards_of(distribute_tensor(iota({}), mesh, {Replicate()})).reconcile().item<int>() == 0);
  });
}

}  // namespace
}  // namespace tessera::testing
