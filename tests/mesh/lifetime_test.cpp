// Meshes and groups go when nothing holds them, on each rank in its own time.

#include "tessera/collectives/detail/backend.h"
#include "tessera/mesh/detail/common_mesh.h"
#include "tessera/mesh/detail/mesh_state.h"
#include "tessera/tessera.h"

#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

RANKS_TEST("a mesh and its groups are freed with their last handle, even while work is under way") {
  on_ranks({6}, [](World& world) {
    std::weak_ptr<const detail::Grid> grid;
    std::weak_ptr<const std::vector<int>> group;
    Work work;
    {
      const DeviceMesh mesh(world, {{"a", 2}, {"b", 3}}, {.ranks = {5, 3, 1, 0, 4, 2}});
      const DeviceMesh row = mesh["b"];
      grid = detail::MeshState::of(mesh).grid;
      group = row.communicator().state().ranks;
      work = row.communicator().all_reduce(Tensor::full({50000}, 1));
    }
    CHECK(grid.expired());
    CHECK(identical(work.wait(), Tensor::full({50000}, 3)));
    work = Work();
    CHECK(group.expired());
  });
}

RANKS_TEST("members that drop a group at different times stay in step") {
  on_ranks({3, 4}, [](World& world) {
    std::vector<int> ranks = {1, 0, 2, 3};
    ranks.resize(world.size());
    DeviceMesh mesh;
    for (int step = 0; step < 12; ++step) {
      if (step % (world.rank() + 1) == 0) {
        mesh = {};
        mesh = DeviceMesh(world, {-1}, {.ranks = ranks});
      }
      const Communicator group = mesh.communicator();
      CHECK(group.all_reduce(Tensor::full({}, step)).wait().item<int>() == step * world.size());
      if (group.rank() == 0) group.send(Tensor::full({}, step), 1).wait();
      if (group.rank() == 1) CHECK(group.receive({}, DType::float32, 0).wait().item<int>() == step);
    }
  });
}

TEST_CASE("the plans of ever new meshes do not keep the old ones") {
  simulate(1, [](World& world) {
    std::weak_ptr<const detail::MeshState> first;
    for (int i = 0; i < 2400; ++i) {
      const DeviceMesh mesh(world, {{"a" + std::to_string(i), 1}}, {.device = Device::meta});
      const DeviceMesh flat = mesh.flatten({}, "flat");
      if (i == 0) first = detail::MeshState::of(flat).root;
      relu(zeros({2}, flat));
    }
    CHECK(first.expired());
  });
}

TEST_CASE("operands on different slices are brought together once, not at every call") {
  dry_run(64, [](World& world) {
    const DeviceMesh mesh(world, {{"dp", -1}, {"cp", 2}, {"tp", 2}});
    const DTensor a = ones({32, 4}, mesh["dp"], {Shard(0)});
    const DTensor b = ones({4}, mesh["tp"], {Shard(0)});
    // Were the two made anew for each call, nothing would hold them between calls.
    const std::weak_ptr<const detail::Grid> common =
        detail::MeshState::of(*detail::common_mesh(a.mesh(), b.mesh())).grid;
    REQUIRE(!common.expired());
    const DeviceMesh both = mesh.slice({"dp", "tp"});
    const Layout lifted = detail::lift(a.layout(), a.mesh(), both);
    CHECK(detail::MeshState::of((a + b).mesh()).grid == common.lock());
    CHECK(lifted == Layout({32, 4}, {16, 2}, {Shard(0), Replicate()}));
  });
}

}  // namespace
}  // namespace tessera::testing
