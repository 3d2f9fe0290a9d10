#include "tessera/dtensor/redistribute.h"

#include "tessera/dtensor/distribute.h"
#include "tessera/dtensor/local_values.h"

#include "tests/support/testing.h"
#include "tests/support/traffic.h"

namespace tessera::testing {
namespace {

using Ints = std::vector<int>;

DTensor spread(const Tensor& whole, const DeviceMesh& mesh, const Placements& placements) {
  return distribute_tensor(whole, mesh, placements, {.from_own_copy = true});
}

DTensor filled(const Shape& shape, const DeviceMesh& mesh, const Placements& placements) {
  const Shape own = Layout(shape, mesh.shape(), placements).local_shape(mesh.coordinate());
  return from_local(Tensor::full(own, 1), mesh, placements, {.shape = shape});
}

RANKS_TEST("five elements on a 2x2 mesh keep their nested shards after the mesh was flattened") {
  on_ranks({4}, [](World& world) {
    const DeviceMesh mesh(world, {2, 2});
    const DeviceMesh flat = mesh.flatten();
    const Ints nested[] = {{0, 1}, {2}, {3}, {4}};
    const Ints chunks[] = {{0, 1}, {2, 3}, {4}, {}};
    const DTensor x = spread(iota({5}), mesh, {Shard(0), Shard(0)});
    CHECK(x.local().to_vector<int>() == nested[world.rank()]);
    CHECK(x.to_vector<int>() == Ints{0, 1, 2, 3, 4});
    CHECK(x.redistribute(flat, {Shard(0)}).local().to_vector<int>() == chunks[world.rank()]);
  });
}

RANKS_TEST("a mesh of ranks [1, 0] gathers in its own order") {
  on_ranks({2}, [](World& world) {
    const DTensor x = spread(iota({3}), DeviceMesh(world, {2}, {.ranks = {1, 0}}), {Shard(0)});
    CHECK(x.local().to_vector<int>() == (world.rank() == 1 ? Ints{0, 1} : Ints{2}));
    CHECK(x.redistribute({Replicate()}).local().to_vector<int>() == Ints{0, 1, 2});
  });
}

RANKS_TEST("a tensor moves to a mesh with none of its ranks") {
  on_ranks({6}, [](World& world) {
    const DeviceMesh first(world, {2}, {.ranks = {0, 1}});
    const DeviceMesh second(world, {3}, {.ranks = {4, 3, 2}});
    const DTensor x = spread(iota({3}), first, {Partial()}).redistribute(second, {Shard(0)});
    CHECK(x.local().to_vector<int>() == (second.is_member() ? Ints{4 - world.rank()} : Ints{}));
  });
}

RANKS_TEST("a slice moves to a mesh that equals one of the slices") {
  on_ranks({4}, [](World& world) {
    const DeviceMesh mesh(world, {{"dp", 2}, {"tp", 2}});
    const DeviceMesh second(world, {2}, {.ranks = {2, 3}});
    const DTensor x = spread(iota({2}), mesh["tp"], {Shard(0)}).redistribute(second, {Replicate()});
    CHECK(x.local().to_vector<int>() == (second.is_member() ? Ints{0, 1} : Ints{}));
  });
}

RANKS_TEST("the other slices cannot get a tensor from a mesh that equals one of them") {
  on_ranks({4}, [](World& world) {
    const DeviceMesh mesh(world, {{"dp", 2}, {"tp", 2}});
    const DTensor x = spread(iota({2}), DeviceMesh(world, {2}, {.ranks = {0, 1}}), {Shard(0)});
    if (world.rank() >= 2) CHECK_ERROR(x.redistribute(mesh["tp"], {Shard(0)}), "to the root mesh");
    CHECK(x.redistribute(mesh, {Replicate(), Shard(0)}).local().item<int>() == world.rank() % 2);
  });
}

RANKS_TEST("a reduction that only one slice remembers does not change the plan of the root") {
  on_ranks({4}, [](World& world) {
    const DeviceMesh mesh(world, {{"dp", 2}, {"tp", 2}});
    // So large that the slices do best to reduce a half each, and to exchange the results.
    const Tensor whole = iota({400000});
    const DTensor x = spread(whole, mesh["tp"], {Partial()});
    if (mesh.coordinate("dp") == 0) CHECK(x.to_vector<int>().back() == 399999);
    const DTensor y = x.redistribute(mesh, {Shard(0).with_order(1), Shard(0)});
    const int quarter = 2 * (world.rank() % 2) + world.rank() / 2;
    CHECK(identical(y.local(), whole.narrow(0, quarter * 100000, 100000)));
  });
}

TEST_CASE("among replicas, a rank takes from its own host") {
  const auto program = [](World& world) {
    const DeviceMesh from(world, {2}, {.ranks = {0, 2}});
    const DeviceMesh to(world, {2}, {.ranks = {3, 1}});
    // Replicas that differ show where each copy came from.
    return from_local(Tensor::full({}, world.rank()), from, {Replicate()})
        .redistribute(to, {Replicate()})
        .local();
  };
  const LocalTensor copies = simulate(4, program, {.ranks_per_host = 2});
  CHECK(copies[1].item<int>() == 0);
  CHECK(copies[3].item<int>() == 2);
}

RANKS_TEST("several redistributions may be under way while their source is gone") {
  on_ranks({4}, [](World& world) {
    const DeviceMesh mesh(world, {2, 2});
    const Tensor whole = iota({300, 50});
    DTensor x = spread(whole, mesh, {Shard(0), Partial()});
    const Traffic traffic;
    PendingDTensor first = redistribute_async(x, {Shard(1), Shard(0)});
    PendingDTensor second = redistribute_async(x, {Replicate(), Replicate()});
    CHECK(traffic.names.size() == 4);
    x = {};
    CHECK(identical(second.wait().local(), whole));
    CHECK(identical(first.wait().full_tensor().local(), whole));
  });
}

RANKS_TEST("the ranks receive the bytes that the plan says") {
  on_ranks({6}, [](World& world) {
    const DTensor x = filled({12, 18}, DeviceMesh(world, {2, 3}), {Partial(), Shard(0)});
    const Traffic traffic;
    x.redistribute({Shard(0), Shard(1)});
    const Tensor own = Tensor::full({}, traffic.bytes, DType::float64);
    CHECK(world.communicator().all_reduce(own, ReduceOp::avg).wait().item<double>() ==
          doctest::Approx(plan_redistribution(x, {Shard(0), Shard(1)}).bytes()));
  });
}

RANKS_TEST("with nothing pending, memory peaks at source, target and a bounded staging buffer") {
  on_ranks({4}, [](World& world) {
    // Two rounds' worth, one for each direction; each shard here is at least twice that.
    constexpr int64_t kStaging = int64_t{4} << 20;
    const DeviceMesh mesh(world, {2, 2});
    const DeviceMesh other(world, {3}, {.ranks = {3, 0, 2}});
    const Shard zigzag(1, Split::zigzag());
    const DTensor x = filled({4096, 2048}, mesh, {Shard(0), zigzag});
    for (const auto& [to, placements] : std::vector<std::pair<DeviceMesh, Placements>>{
             {mesh, {Shard(1), Shard(0, Split::zigzag())}},
             {mesh, {Replicate(), Replicate()}},
             {mesh, {Shard(0), Partial()}},
             {other, {zigzag}}}) {
      const int64_t before = memory_stats().bytes_in_use;
      reset_peak_memory();
      const DTensor y = x.redistribute(to, placements);
      INFO(to_string(placements));
      CHECK(memory_stats().peak_bytes <= before + y.local().nbytes() + kStaging);
    }
  });
}

RANKS_TEST("the same placements give each shape and mesh its own layout, again and again") {
  on_ranks({4}, [](World& world) {
    for (int round = 0; round < 2; ++round) {
      for (int64_t rows = 1; rows < 12; ++rows) {
        for (const Shape& shape : {Shape{4, 1}, Shape{2, 2}, Shape{4, 1}}) {
          const DeviceMesh mesh(world, shape);
          const Placements wanted = {Shard(0), Replicate()};
          const DTensor x = distribute_tensor(iota({rows}), mesh, {Replicate(), Replicate()})
                                .redistribute(wanted);
          CHECK(x.layout() == Layout({rows}, shape, wanted));
        }
      }
    }
  });
}

RANKS_TEST("a slice of a replica does not keep the replica alive") {
  on_ranks({4}, [](World& world) {
    const int64_t before = memory_stats().bytes_in_use;
    const DTensor x = filled({400}, DeviceMesh(world, {4}), {Replicate()}).redistribute({Shard(0)});
    CHECK(memory_stats().bytes_in_use - before == 400);
  });
}

TEST_CASE("ranks that ask for different layouts get an error") {
  const auto program = [](World& world) {
    const DTensor x = filled({4, 4, 4}, DeviceMesh(world, {2}), {Shard(0)});
    x.redistribute({Shard(1 + world.rank())});
  };
  CHECK_ERROR(simulate(2, program), "disagree", "for redistribute", "layouts");
}

TEST_CASE("a target that does not fit the tensor is refused") {
  simulate(2, [](World& world) {
    const DeviceMesh mesh(world, {2});
    const DTensor x = spread(iota({4}, DType::int32), mesh, {Shard(0)});
    CHECK_ERROR(x.redistribute({Shard(1)}), "redistribute", "Shard(1)", "[4]");
    CHECK_ERROR(x.redistribute({Shard(0), Shard(0)}), "2 placements");
    CHECK_ERROR(x.redistribute({Partial(ReduceOp::avg)}), "Partial(avg)", "int32");
    CHECK_ERROR(x.redistribute(mesh, Layout::replicated({5}, {2})), "[5]", "[4]");
    CHECK_ERROR(x.redistribute(mesh, Layout::replicated({4}, {3})), "mesh of shape [3]");
    CHECK_ERROR(x.redistribute(DeviceMesh(world, {2}, {.device = Device::meta}), {Shard(0)}),
                "one kind of device");
    CHECK_ERROR(DTensor().redistribute({Shard(0)}), "undefined");
  });
}

}  // namespace
}  // namespace tessera::testing
