#include <cmath>

#include "tessera/tessera.h"

#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

RANKS_TEST("SGD has momentum, decay, groups and a factor for the rate") {
  on_ranks({1, 4}, [](World& world) {
    const DeviceMesh mesh(world, {-1});
    std::vector<DTensor> w;
    w.reserve(3);
    for (int i = 0; i < 3; ++i) w.push_back(ones({3}, mesh, {Shard(0)}).requires_grad());
    nn::SGD optimizer({w[0]}, {.lr = 0.5, .momentum = 0.5});
    optimizer.add_group({w[1]}, {.lr = 0.5, .momentum = 0.5, .nesterov = true});
    optimizer.add_group({w[2]}, {.lr = 0.5, .weight_decay = 1});
    for (const double factor : {1.0, 0.5}) {
      backward(sum(2 * (w[0] + w[1] + w[2])));
      optimizer.step(factor);
      optimizer.zero_grad();
    }
    CHECK(w[0].to_vector<float>() == std::vector<float>(3, 1 - 0.5 * 2 - 0.25 * 3));
    CHECK(w[1].to_vector<float>() == std::vector<float>(3, 1 - 0.5 * 3 - 0.25 * 3.5));
    CHECK(w[2].to_vector<float>() == std::vector<float>(3, -0.5 - 0.25 * 1.5));
    CHECK_ERROR(optimizer.add_group({w[0]}, {}), "stands twice");
    CHECK_ERROR(optimizer.options(3), "SGD", "no group 3 among 3");
    CHECK_ERROR(optimizer.step(-1), "SGD", "-1");
  });
}

TEST_CASE("the schedule rises linearly and falls along a cosine to its floor") {
  const nn::WarmupCosine schedule{.warmup = 4, .steps = 12, .floor = 0.2};
  CHECK(schedule(1) == 0.25);
  CHECK(schedule(4) == 1);
  CHECK(schedule(8) == doctest::Approx(0.6));
  CHECK(schedule(12) == 0.2);
  CHECK(schedule(99) == 0.2);
  CHECK_ERROR(schedule(0), "step 0");
}

RANKS_TEST("clipping counts each element once, over slices, disjoint meshes and pending sums") {
  on_ranks({4}, [](World& world) {
    const DeviceMesh root(world, {{"dp", 2}, {"tp", 2}});
    const DeviceMesh pair(world, {2}, {.ranks = {3, 1}});
    const std::vector<DTensor> w = {ones({3}, root, {Replicate(), Shard(0)}).requires_grad(),
                                    ones({2}, root["tp"]).requires_grad(),
                                    ones({5}, root["dp"], {Shard(0)}).requires_grad(),
                                    ones({6}, pair, {Shard(0)}).requires_grad()};
    const auto set_gradients = [&] {
      for (const DTensor& x : w) x.zero_grad();
      backward(sum(w[0] * ones({2, 3}, root, {Shard(0), Replicate()})),
               {.reduce_gradients = false});
      for (size_t i = 1; i < w.size(); ++i) backward(sum(w[i] * -2));
    };
    set_gradients();
    CHECK_FALSE(w[0].grad().layout().pending().empty());
    CHECK(nn::clip_grad_norm_(w, 100, {.ord = INFINITY}) == 2);
    CHECK(nn::clip_grad_norm_(w, 100, {.ord = 1}) == 32);
    const Trace trace;
    CHECK(nn::clip_grad_norm_(w, 2) == 8);
    CHECK(trace.collective_names() == std::vector<std::string>{"all_reduce"});
    CHECK(distance(w[0].grad().full_tensor().local(), Tensor::full({3}, 0.5)) < 1e-6);
    CHECK(distance(w[2].grad().full_tensor().local(), Tensor::full({5}, -0.5)) < 1e-6);
    CHECK_ERROR(nn::clip_grad_norm_(w, -1), "max_norm -1");
  });
}

TEST_CASE("clipping takes the norm of a Partial leaf's whole gradient") {
  simulate(3, [](World& world) {
    const DeviceMesh mesh(world, {3});
    const DTensor x = ones({4}, mesh, {Partial()}).requires_grad();
    backward(sum(ones({3, 4}, mesh, {Shard(0)}) * x));
    CHECK(nn::clip_grad_norm_({x}, 100) == 6);
  });
}
RANKS_TEST("a frozen parameter is left alone, and costs no memory, until it has a gradient") {
  on_ranks({2}, [](World& world) {
    const DTensor w = ones({1000}, DeviceMesh(world, {2}), {Shard(0)});
    const int64_t before = memory_stats().bytes_in_use;
    nn::AdamW adam({w}, {.lr = 0.5, .eps = 0, .weight_decay = 0});
    adam.step();
    CHECK_LT(memory_stats().bytes_in_use - before, w.local().nbytes());
    CHECK_EQ(sum(w).item<float>(), 1000);
    backward(sum(w.requires_grad()));
    adam.step();
    CHECK_EQ(sum(w).item<float>(), doctest::Approx(500));
  });
}

RANKS_TEST("a rank outside the parameters' mesh is told that it cannot know their norm") {
  on_ranks({2}, [](World& world) {
    const DTensor w = ones({4}, DeviceMesh(world, {1}, {.ranks = {0}})).requires_grad();
    backward(sum(w));
    if (world.rank() == 0) {
      CHECK_EQ(nn::clip_grad_norm_({w}, 1), 2);
    } else {
      CHECK_ERROR(nn::clip_grad_norm_({w}, 1), "clip_grad_norm_", "rank 1", "is_member");
    }
  });
}

}  // namespace
}  // namespace tessera::testing
