#include "tessera/dtensor/local_values.h"

#include "tessera/dtensor/distribute.h"

#include "tests/support/testing.h"
#include "tests/support/traffic.h"

namespace tessera::testing {
namespace {

using Ints = std::vector<int>;

RANKS_TEST("from_local takes pieces of 1 and 3 where they are") {
  on_ranks({2}, [](World& world) {
    const Tensor piece = Tensor::from(world.rank() == 0 ? Ints{0} : Ints{1, 2, 3});
    const DTensor x = from_local(piece, DeviceMesh(world, {2}), {Shard(0)});
    CHECK(x.shape() == Shape{4});
    CHECK(x.placements() == Placements{Shard(0, Split::sizes({1, 3}))});
    CHECK(x.local().bytes() == piece.bytes());
    CHECK(x.to_vector<int>() == Ints{0, 1, 2, 3});
  });
}

RANKS_TEST("from_local joins ragged and empty pieces in the order of the cuts") {
  on_ranks({4}, [](World& world) {
    const Ints pieces[] = {{}, {3}, {0, 1, 2}, {4, 5}};
    const DTensor x = from_local(Tensor::from(pieces[world.rank()]), DeviceMesh(world, {2, 2}),
                                 {Shard(0).with_order(1), Shard(0)});
    CHECK(x.to_vector<int>() == Ints{0, 1, 2, 3, 4, 5});
  });
}

RANKS_TEST("from_local with a shape needs no other rank") {
  on_ranks({2}, [](World& world) {
    if (world.rank() == 0) return;
    const DeviceMesh mesh(world, {2});
    CHECK(from_local(iota({2}), mesh, {Shard(0)}, {.shape = Shape{5}}).shape() == Shape{5});
    CHECK_ERROR(from_local(iota({3}), mesh, {Shard(0)}, {.shape = Shape{5}}), "from_local",
                "rank 1 passes the shape [3]", "gives it [2]");
  });
}

RANKS_TEST("pieces that do not fit together are refused on every rank") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {2});
    const auto piece = [&](const Tensor& first, const Tensor& second) {
      return world.rank() == 0 ? first : second;
    };
    CHECK_ERROR(from_local(piece(iota({2, 3}), iota({2, 4})), mesh, {Shard(0)}), "from_local",
                "rank 1", "[2, 4]", "[2, 3]");
    CHECK_ERROR(from_local(piece(iota({2}), iota({3})), mesh, {Replicate()}), "[3]", "[2]");
    CHECK_ERROR(from_local(piece(iota({2}), iota({2, 1})), mesh, {Shard(0)}), "number of dims");
    CHECK_ERROR(from_local(piece(iota({2}), iota({2}, DType::int32)), mesh, {Shard(0)}), "int32");
    CHECK_ERROR(from_local(piece(iota({2}), Tensor()), mesh, {Shard(0)}), "rank 1", "undefined");
    CHECK_ERROR(from_local(piece(iota({1}), iota({3})), mesh, {Shard(0, Split::zigzag())}),
                "gives it [2]");
    CHECK_ERROR(from_local(iota({2}), mesh, {Shard(0), Shard(0)}), "2 placements");
  });
}

RANKS_TEST("to_local and full_tensor give tensors on the rank's own mesh") {
  on_ranks({3}, [](World& world) {
    const DeviceMesh mesh(world, {3});
    const DTensor x = distribute_tensor(iota({2, 4}), mesh, {Shard(1)});
    const Traffic traffic;
    const DTensor own = x.to_local();
    CHECK(own.mesh().ranks() == Ints{world.rank()});
    CHECK(own.shape() == Shape{2, world.rank() < 2 ? 2 : 0});
    CHECK(traffic.names.empty());
    CHECK(x.full_tensor().mesh() == mesh.local());
    CHECK(identical(x.full_tensor().local(), iota({2, 4})));
    CHECK(from_local(own, mesh, {Shard(1)}).layout() == x.layout());
    CHECK_ERROR(from_local(x, mesh, {Shard(1)}), "not on this rank's own mesh");
  });
}

RANKS_TEST("local_map hands its function the shards in the layouts that it asks for") {
  on_ranks({2}, [](World& world) {
    const DTensor x = distribute_tensor(iota({2, 2}), DeviceMesh(world, {2}), {Shard(0)});
    const auto same = [](const std::vector<DTensor>& shards) { return shards; };
    const DTensor y = local_map(same, {x}, {.results = {{Partial()}}, .inputs = {{Shard(1)}}})[0];
    CHECK(y.to_vector<int>() == Ints{1, 5});
    CHECK_ERROR(local_map(same, {x}, {}), "returned 1 tensors");
  });
}

RANKS_TEST("item sees the global value, and reduces it once") {
  on_ranks({3}, [](World& world) {
    const DeviceMesh mesh(world, {3});
    const DTensor sum = from_local(Tensor::full({}, world.rank() + 1), mesh, {Partial()});
    const Traffic traffic;
    CHECK(sum.item<int>() == 6);
    CHECK(sum.item<double>() == 6);
    CHECK(traffic.names.size() == 1);
    CHECK(distribute_tensor(Tensor::full({1}, 7), mesh, {Shard(0)}).item<int>() == 7);
    CHECK_ERROR(distribute_tensor(iota({3}), mesh, {Shard(0)}).item<int>(), "item", "3 elements");
  });
}

RANKS_TEST("a tensor prints its global values, placements and mesh") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {{"tp", 2}});
    CHECK(to_string(distribute_tensor(iota({2, 2}), mesh, {Shard(1)})) ==
          "float32[2, 2]\n[[0., 1.],\n [2., 3.]] as (Shard(1)) on mesh(tp=2)");
    CHECK(to_string(DTensor()) == "undefined");
  });
}

RANKS_TEST("a rank outside the mesh knows the shape, holds nothing and passes through") {
  on_ranks({3}, [](World& world) {
    const DeviceMesh mesh(world, {2}, {.ranks = {2, 1}});
    const DTensor x = distribute_tensor(iota({4}), mesh, {Partial()}).redistribute({Shard(0)});
    const DTensor again = from_local(x.to_local(), mesh, {Shard(0)}, {.shape = x.shape()});
    CHECK(again.full_tensor().shape() == Shape{4});
    if (mesh.is_member()) return;
    CHECK(x.local().numel() == 0);
    CHECK(x.local_indices()[0].empty());
    CHECK(to_string(x) == "float32[4] as (Shard(0)) on mesh(dim0=2; ranks [2, 1])");
    CHECK_ERROR(x.to_vector<float>(), "rank 0 is not in", "is_member()");
  });
}

}  // namespace
}  // namespace tessera::testing
