#include "tessera/placements/planner.h"

#include "tessera/dtensor/distribute.h"
#include "tessera/dtensor/redistribute.h"

#include "tests/support/drawn_layout.h"
#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

constexpr Link kFast = {1e-6, 1e10};
constexpr Link kSlow = {1e-6, 1e8};

std::string plan(const Shape& shape, const Shape& mesh, std::string_view from, std::string_view to,
                 const Links& links = {}) {
  return to_string(plan_redistribution(Layout(shape, mesh, parse_placements(from)),
                                       Layout(shape, mesh, parse_placements(to)), DType::float32,
                                       links.empty() ? Links::filled(mesh.size(), kFast) : links));
}

/// The mesh dims along which each step communicates, to reduce a large tensor over all of `mesh`.
std::vector<Dims> order_of_reduction(const DeviceMesh& mesh) {
  const DTensor x = distribute_tensor(Tensor::empty({1 << 20}, DType::float32, Device::meta), mesh,
                                      {Partial(), Partial()}, {.from_own_copy = true});
  std::vector<Dims> order;
  for (const RedistributionStep& step : plan_redistribution(x, {Replicate(), Replicate()}).steps) {
    order.push_back(step.dims.list());
  }
  return order;
}

TEST_CASE("on one mesh dim each change of placement is its native collective") {
  CHECK(plan({8, 8}, {4}, "S0", "S0") == "nothing to do");
  CHECK(plan({8, 8}, {4}, "R", "S0") == "slice to (Shard(0))");
  CHECK(plan({8, 8}, {4}, "R", "P") == "make_partial to (Partial(sum))");
  CHECK(plan({8, 8}, {4}, "P(avg)", "P") == "make_partial to (Partial(sum))");
  CHECK(plan({8, 8}, {4}, "S0", "R") == "all_gather along [0] to (Replicate), 192 bytes");
  CHECK(plan({8, 8}, {4}, "S0", "S1") == "all_to_all along [0] to (Shard(1)), 48 bytes");
  CHECK(plan({8, 8}, {4}, "P", "R") == "all_reduce along [0] to (Replicate), 384 bytes");
  CHECK(plan({8, 8}, {4}, "P", "Z1") ==
        "reduce_scatter along [0] to (Shard(1, zigzag)), 192 bytes");
}

TEST_CASE("with nothing pending there is one exchange, along the mesh dims that need it") {
  CHECK(plan({8, 8}, {2, 2}, "S0, S1", "S1, S0") ==
        "all_to_all along [0, 1] to (Shard(1), Shard(0)), 32 bytes");
  CHECK(plan({8, 8}, {2, 2}, "S0, S0", "S0, R") ==
        "all_gather along [1] to (Shard(0), Replicate), 64 bytes");
  CHECK(plan({8, 8}, {2, 2}, "S0, R", "R, S0") ==
        "all_gather along [0] to (Replicate, Shard(0)), 64 bytes");
}

TEST_CASE("a plan slices before it reduces, and reduces before it gathers") {
  CHECK(plan({64, 64}, {2, 2}, "R, P", "S0, R") ==
        "slice to (Shard(0), Partial(sum)); "
        "all_reduce along [1] to (Shard(0), Replicate), 8192 bytes");
  CHECK(plan({64, 64}, {2, 2}, "S0, P", "R, R") ==
        "reduce_scatter along [1] to (Shard(0), Shard(1)), 4096 bytes; "
        "all_gather along [0, 1] to (Replicate, Replicate), 12288 bytes");
}

TEST_CASE("a shard becomes a term where it lies") {
  CHECK(plan({8, 8}, {4}, "S0", "P") == "make_partial to (Partial(sum))");
  CHECK(plan({8, 8}, {4}, "Z1", "P(max)") == "make_partial to (Partial(max))");
  CHECK(plan({8, 8}, {2, 2}, "S0, S0", "S0, P") == "make_partial to (Shard(0), Partial(sum))");
  CHECK(plan({8, 8}, {2, 2}, "S0, R", "P, S0").find("along") == std::string::npos);
  CHECK(plan({8, 8}, {2, 2}, "S0, S1", "P, R") ==
        "all_gather along [1] to (Shard(0), Replicate), 64 bytes; "
        "make_partial to (Partial(sum), Replicate)");
  CHECK(plan({8, 8}, {4}, "S0", "P(avg)").starts_with("all_gather"));
}

TEST_CASE("another kind of pending reduction is carried out first") {
  CHECK(plan({8}, {2}, "P(max)", "P") ==
        "all_reduce along [0] to (Replicate), 32 bytes; make_partial to (Partial(sum))");
}

TEST_CASE("a large reduction crosses a slow link in small shares, and a small one in one step") {
  CHECK(plan({1 << 20}, {2, 4}, "P, P", "R, R", {kSlow, kFast}) ==
        "reduce_scatter along [1] to (Partial(sum), Shard(0)), 3145728 bytes; "
        "all_reduce along [0] to (Replicate, Shard(0)), 1048576 bytes; "
        "all_gather along [1] to (Replicate, Replicate), 3145728 bytes");
  CHECK(plan({4}, {2, 4}, "P, P", "R, R", {kSlow, kFast}) ==
        "all_reduce along [0, 1] to (Replicate, Replicate), 28 bytes");
}

TEST_CASE("a transposition on 16,384 ranks is one exchange") {
  const Shape shape = {16384, 16384};
  const RedistributionPlan found = plan_redistribution(
      Layout(shape, {128, 128}, {Shard(0), Shard(1)}),
      Layout(shape, {128, 128}, {Shard(1), Shard(0)}), DType::uint8, {kFast, kFast});
  REQUIRE(found.steps.size() == 1);
  CHECK(found.bytes() == doctest::Approx(128 * 127).epsilon(0.02));
}

TEST_CASE("the steps of a plan join up, and cost no more than those found without a search") {
  for (int seed = 0; seed < seed_count(200); ++seed) {
    INFO("seed ", seed);
    Dice dice(seed);
    const Shape shape = draw_shape(dice, 3);
    const Shape mesh = draw_mesh_shape(dice, 12);
    const auto draw = [&] {
      return Layout(shape, mesh,
                    DrawnLayout(dice, shape, mesh, {ReduceOp::sum, ReduceOp::max}).placements());
    };
    const Layout source = draw();
    const Layout target = draw();
    Links links;
    while (links.size() < mesh.size()) links.push_back(dice.one_in(2) ? kFast : kSlow);
    const RedistributionPlan found = plan_redistribution(source, target, DType::float32, links);
    Layout at = source;
    for (const RedistributionStep& step : found.steps) {
      REQUIRE(std::exchange(at, step.to) == step.from);
    }
    REQUIRE(at == target);
    const RedistributionPlan direct = detail::direct_plan(source, target, DType::float32, links);
    REQUIRE(found.seconds() <= direct.seconds() + 1e-12);
    REQUIRE(found.communicates() == direct.communicates());
  }
}

TEST_CASE("layouts of other shapes cannot be planned") {
  CHECK_ERROR(plan_redistribution(Layout::replicated({4}, {2}), Layout::replicated({5}, {2}),
                                  DType::float32, {kFast}),
              "plan_redistribution", "[4]", "[5]");
}

TEST_CASE("the cost model knows which mesh dims cross hosts") {
  simulate(8,
           [](World& world) {
             const DeviceMesh mesh(world, {2, 4}, {.device = Device::meta});
             CHECK(mesh.links()[0].bandwidth == cost_model().between_hosts.bandwidth);
             CHECK(mesh.links()[1].bandwidth == cost_model().within_host.bandwidth);
             CHECK(order_of_reduction(mesh) == std::vector<Dims>{{1}, {0}, {1}});
             const DeviceMesh turned(world, {4, 2},
                                     {.ranks = {0, 4, 1, 5, 2, 6, 3, 7}, .device = Device::meta});
             CHECK(order_of_reduction(turned) == std::vector<Dims>{{0}, {1}, {0}});
           },
           {.ranks_per_host = 4});
}

TEST_CASE("a link that is set by name changes the plan") {
  simulate(4, [](World& world) {
    const DeviceMesh mesh(world, {{"dp", 2}, {"tp", 2}}, {.device = Device::meta});
    CHECK(order_of_reduction(mesh) == std::vector<Dims>{{0, 1}});
    set_cost_model({.by_dim_name = {{"tp", kSlow}}});
    CHECK(order_of_reduction(mesh) == std::vector<Dims>{{0}, {1}, {0}});
  });
}

TEST_CASE("a cost model with impossible figures is refused") {
  CHECK_ERROR(set_cost_model({.within_host = {-1, 1}}), "within_host", "-1");
  CHECK_ERROR(set_cost_model({.by_dim_name = {{"dp", {0, 0}}}}), "dp", "bandwidth 0");
  CHECK_ERROR(set_cost_model({.flops = 0}), "flops");
}

}  // namespace
}  // namespace tessera::testing
