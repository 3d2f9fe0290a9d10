#include "tessera/mesh/device_mesh.h"

#include <unordered_set>

#include "tessera/mesh/detail/common_mesh.h"

#include "tests/support/testing.h"
#include "tests/support/traffic.h"

namespace tessera::testing {
namespace {

using Ranks = std::vector<int>;
using Names = std::vector<std::string>;

/// The members' world ranks, as a collective finds them.
Ranks heard_in(const Communicator& group, const World& world) {
  return group.all_gather(Tensor::from<int>({world.rank()})).wait().to_vector<int>();
}

DeviceMesh cube(const World& world) { return {world, {{"pp", 2}, {"dp", 2}, {"tp", 2}}}; }

RANKS_TEST("a mesh has named dims, one inferred size and row-major coordinates") {
  on_ranks({6}, [](World& world) {
    const DeviceMesh mesh(world, {{"dp", -1}, {"tp", 3}});
    CHECK(mesh.shape() == Shape{2, 3});
    CHECK(mesh.size("dp") == 2);
    CHECK(mesh.coordinate() == Coordinate{world.rank() / 3, world.rank() % 3});
    CHECK(mesh.coordinate("tp") == world.rank() % 3);
    CHECK(mesh.coordinate_of(5) == Coordinate{1, 2});
    CHECK(mesh.rank_at({1, 0}) == 3);
    CHECK(to_string(mesh) == "mesh(dp=2, tp=3)");
    CHECK(DeviceMesh(world, {3, 2}).names() == Names{"dim0", "dim1"});
  });
}

RANKS_TEST("a mesh keeps the order of an explicit rank list in its slices and groups") {
  on_ranks({4}, [](World& world) {
    const DeviceMesh mesh(world, {{"dp", 2}, {"tp", 2}}, {.ranks = {3, 0, 2, 1}});
    const Ranks rows[] = {{3, 0}, {2, 1}, {2, 1}, {3, 0}};
    const Ranks columns[] = {{0, 1}, {0, 1}, {3, 2}, {3, 2}};
    CHECK(mesh["tp"].ranks() == rows[world.rank()]);
    CHECK(heard_in(mesh.communicator("dp"), world) == columns[world.rank()]);
    CHECK(heard_in(mesh.communicator(), world) == Ranks{3, 0, 2, 1});
    CHECK(to_string(mesh) == "mesh(dp=2, tp=2; ranks [3, 0, 2, 1])");
  });
}

RANKS_TEST("a rank may hold and slice a mesh that it is not in") {
  on_ranks({6}, [](World& world) {
    const DeviceMesh mesh(world, {{"dp", 2}, {"tp", -1}}, {.ranks = {5, 1, 4, 2}});
    const bool is_member = world.rank() % 3 != 0;
    CHECK(mesh.is_member() == is_member);
    CHECK(mesh["tp"].is_member() == is_member);
    CHECK(mesh.flatten().ranks() == Ranks{5, 1, 4, 2});
    if (is_member) return;
    CHECK_ERROR(mesh.coordinate(), "is not in", "is_member()");
    CHECK_ERROR(mesh.communicator(), "is not in");
  });
}

TEST_CASE("a slice has the named dims, in the order of the names") {
  simulate(8, [](World& world) {
    const int dp = world.rank() & 2;
    const DeviceMesh slice = cube(world).slice({"tp", "pp"});
    CHECK(slice.names() == Names{"tp", "pp"});
    CHECK(slice.ranks() == Ranks{dp, dp + 4, dp + 1, dp + 5});
    CHECK(slice["pp"] == cube(world)["pp"]);
    CHECK(slice.root() == cube(world));
  });
}

TEST_CASE("dims flatten even if they are not adjacent") {
  simulate(8, [](World& world) {
    const DeviceMesh flat = cube(world).flatten({"tp", "pp"});
    CHECK(flat.names() == Names{"tp_pp", "dp"});
    CHECK(flat.ranks() == Ranks{0, 2, 4, 6, 1, 3, 5, 7});
    CHECK(cube(world).flatten({}, "all").names() == Names{"all"});
    CHECK(cube(world).flatten() == DeviceMesh(world, {8}));
  });
}

RANKS_TEST("unflatten undoes flatten, and may divide a dim anew") {
  on_ranks({6}, [](World& world) {
    const DeviceMesh mesh(world, {{"dp", 2}, {"tp", 3}});
    const DeviceMesh flat = mesh.flatten();
    CHECK(flat.unflatten("dp_tp", {{"a", 2}, {"b", -1}})["b"] == mesh["tp"]);
    const int even = world.rank() & ~1;
    CHECK(flat.unflatten("dp_tp", {{"a", 3}, {"b", 2}})["b"].ranks() == Ranks{even, even + 1});
    const DeviceMesh across = mesh.flatten({"tp", "dp"}).unflatten("tp_dp", {2, 3});
    CHECK(across.ranks() == Ranks{0, 3, 1, 4, 2, 5});
  });
}

TEST_CASE("slices of one root concatenate") {
  simulate(8, [](World& world) {
    const DeviceMesh mesh = cube(world);
    CHECK(DeviceMesh::concatenate({mesh["tp"], mesh["pp"]}) == mesh.slice({"tp", "pp"}));
    const DeviceMesh joined =
        DeviceMesh::concatenate({mesh.flatten({"pp", "dp"})["pp_dp"], mesh["tp"]});
    CHECK(to_string(joined) == "mesh(pp_dp=4, tp=2)");
    CHECK_ERROR(DeviceMesh::concatenate({mesh["tp"], mesh.flatten()}), "overlap");
    CHECK_ERROR(DeviceMesh::concatenate({mesh["tp"], DeviceMesh(world, {8})}), "one root");
    CHECK_ERROR(DeviceMesh::concatenate({}), "no meshes");
  });
}

TEST_CASE("slices of one root have a common mesh, and unrelated meshes have none") {
  simulate(8, [](World& world) {
    const DeviceMesh mesh = cube(world);
    CHECK(detail::common_mesh(mesh["tp"], mesh["pp"]) == mesh.slice({"pp", "tp"}));
    CHECK(detail::common_mesh(mesh["tp"], mesh) == mesh);
    CHECK(detail::common_mesh(mesh.flatten(), mesh) == mesh);
    CHECK(!detail::common_mesh(mesh["tp"], DeviceMesh(world, {2, 4})));
  });
}

RANKS_TEST("meshes over the same ranks and shape are equal and hash alike on every rank") {
  on_ranks({4}, [](World& world) {
    const DeviceMesh mesh(world, {{"dp", 2}, {"tp", 2}});
    const std::unordered_set<DeviceMesh> distinct = {
        mesh,
        DeviceMesh(world, {2, 2}),
        DeviceMesh(world, {4}).unflatten("dim0", {2, 2}),
        DeviceMesh(world, {4}),
        mesh.slice({"tp", "dp"}),
        DeviceMesh(world, {2, 2}, {.ranks = {0, 2, 1, 3}}),
        DeviceMesh(world, {2, 2}, {.device = Device::meta})};
    CHECK(distinct.size() == 4);
    const Tensor hash = Tensor::from<int64_t>({static_cast<int64_t>(mesh.hash())});
    CHECK(identical(world.communicator().broadcast(hash, 0).wait(), hash));
  });
}

RANKS_TEST("groups are made once, shared between meshes, and without communication") {
  on_ranks({4}, [](World& world) {
    const Traffic traffic;
    const DeviceMesh mesh(world, {{"dp", 2}, {"tp", 2}});
    CHECK(mesh.communicator("tp") == mesh["tp"].communicator());
    CHECK(mesh.communicator() == world.communicator());
    CHECK(traffic.names.empty());
  });
}

RANKS_TEST("some ranks may use a sub-mesh that the others never hear of") {
  on_ranks({6}, [](World& world) {
    const DeviceMesh mesh(world, {{"pp", 2}, {"tp", 3}});
    if (mesh.coordinate("pp") == 1) {
      CHECK(heard_in(mesh["tp"].communicator(), world) == Ranks{3, 4, 5});
    }
    if (world.rank() % 5 == 0) {
      const DeviceMesh ends(world, {2}, {.ranks = {5, 0}});
      CHECK(heard_in(ends.communicator(), world) == Ranks{5, 0});
    }
    CHECK(heard_in(mesh.communicator(), world) == mesh.ranks());
  });
}

TEST_CASE("impossible meshes are refused") {
  simulate(4, [](World& world) {
    CHECK_ERROR(DeviceMesh(world, {{"dp", 2}, {"tp", 3}}), "dp=2, tp=3", "6 ranks", "there are 4");
    CHECK_ERROR(DeviceMesh(world, {-1, 3}), "a multiple of 3");
    CHECK_ERROR(DeviceMesh(world, {-1, -1}), "one may be -1");
    CHECK_ERROR(DeviceMesh(world, {0, -1}), "1 or more");
    CHECK_ERROR(DeviceMesh(world, {{"dp", 2}, {"dp", 2}}), "\"dp\" stands twice");
    CHECK_ERROR(DeviceMesh(world, {4, 1, 1, 1, 1, 1, 1, 1, 1}), "9 dims");
    CHECK_ERROR(DeviceMesh(world, {2}, {.ranks = {1, 1}}), "rank 1 stands twice");
    CHECK_ERROR(DeviceMesh(world, {2}, {.ranks = {1, 4}}), "rank 4", "does not exist");
    CHECK_ERROR(DeviceMesh().shape(), "empty");
  });
}

TEST_CASE("unknown names and coordinates are refused") {
  simulate(4, [](World& world) {
    const DeviceMesh mesh(world, {{"dp", 2}, {"tp", 2}});
    CHECK_ERROR(mesh["cp"], "mesh(dp=2, tp=2)", "no dim \"cp\"");
    CHECK_ERROR(mesh.slice({"dp", "dp"}), "slice", "twice");
    CHECK_ERROR(mesh.flatten({"tp", "tp"}), "flatten", "twice");
    CHECK_ERROR(mesh.unflatten("tp", {3, -1}), "unflatten", "multiple of 3");
    CHECK_ERROR(mesh.rank_at({2, 0}), "[2, 0]");
    CHECK_ERROR(mesh.coordinate_of(4), "rank 4");
  });
}

TEST_CASE("mesh dims are read from text") {
  const std::vector<MeshDim> dims = parse_mesh_dims("dp=-1, tp = 3");
  REQUIRE(dims.size() == 2);
  CHECK(dims[0].size == -1);
  CHECK(dims[1].name == "tp");
  for (const char* text : {"", "dp", "dp=0", "dp=2,", "=2", "dp=2x"}) {
    CHECK_ERROR(parse_mesh_dims(text), "like dp=2,tp=3");
  }
}

}  // namespace
}  // namespace tessera::testing
