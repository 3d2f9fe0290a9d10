#include <cmath>

#include "tessera/context_parallel/attention.h"
#include "tessera/dtensor/local_values.h"
#include "tessera/ops/ops.h"
#include "tessera/tensor/memory.h"

#include "tests/support/drawn_layout.h"
#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

Tensor whole(const DTensor& x) { return x.full_tensor().local(); }

std::vector<Tensor> draws(const Shape& shape, const DeviceMesh& mesh, const Placements& where) {
  manual_seed(7);
  const DTensor uniform = rand(shape, mesh, where);
  std::vector<Tensor> all = {
      whole(uniform),
      whole(randn(shape, mesh, where, {.dtype = DType::float64})),
      whole(randn(shape, mesh, where, {.dtype = DType::bfloat16})),
      whole(randint(-5, int64_t{1} << 40, shape, mesh, where)),
      whole(bernoulli(uniform)),
      whole(dropout(uniform, 0.3)),
  };
  if (!shape.empty() && shape.back() > 0) {
    all.push_back(whole(multinomial(uniform + 1, 1)));
    all.push_back(whole(multinomial(uniform + 1, 3, {.replacement = true})));
  }
  return all;
}

/// Whether counts are within five standard deviations of their shares.
void check_shares(const DTensor& values, const std::vector<double>& shares) {
  const auto counts = bincount(flatten(to(values, DType::int64)), {.minlength = std::ssize(shares)})
                          .to_vector<double>();
  REQUIRE_EQ(counts.size(), shares.size());
  for (size_t i = 0; i < shares.size(); ++i) {
    const double expected = shares[i] * static_cast<double>(values.numel());
    CHECK_LE(std::abs(counts[i] - expected), 5 * std::sqrt(expected * (1 - shares[i])));
  }
}

RANKS_TEST("draws have the same bits on every mesh and layout") {
  on_ranks({2, 3, 4, 6}, [](World& world) {
    for (int seed = 0; seed < seed_count(15); ++seed) {
      Dice dice(seed);
      const DeviceMesh mesh(world, draw_mesh_shape(dice, world.size()));
      const Shape shape = draw_shape(dice, 3);
      const Placements placements = DrawnLayout(dice, shape, mesh.shape()).placements();
      INFO(to_string(shape), " as ", to_string(placements), " on ", to_string(mesh));
      const std::vector<Tensor> found = draws(shape, mesh, placements);
      const std::vector<Tensor> wanted = draws(shape, mesh.local(), {});
      for (size_t i = 0; i < found.size(); ++i) CHECK_MESSAGE(identical(found[i], wanted[i]), i);
    }
  });
}

TEST_CASE("draws follow their distributions") {
  simulate(2, [](World& world) {
    const DeviceMesh mesh(world, {2});
    const Shape shape = {200, 200};
    const Placements cut = {Shard(1)};
    manual_seed(1);
    const std::vector<double> eighths(8, 0.125);
    check_shares(rand(shape, mesh, cut) * 8, eighths);
    check_shares(rand(shape, mesh, cut, {.dtype = DType::bfloat16}) * 8, eighths);
    check_shares(randint(-3, 4, shape, mesh, cut) + 3, std::vector<double>(7, 1.0 / 7));
    const DTensor normal = randn(shape, mesh, cut);
    check_shares(clamp(floor(normal) + 4, {.min = 0, .max = 7}),
                 {0.00135, 0.0214, 0.13591, 0.34134, 0.34134, 0.13591, 0.0214, 0.00135});
    check_shares(bernoulli(full(shape, 0.2, mesh, cut)), {0.8, 0.2});
    check_shares(dropout(ones(shape, mesh, cut), 0.75), {0.75, 0, 0, 0, 0.25});

    const DTensor weights = to(arange(4, mesh, {Shard(0)}), DType::float32);
    check_shares(multinomial(weights, 20000, {.replacement = true}), {0, 1 / 6., 2 / 6., 3 / 6.});
    const DTensor pairs = multinomial(expand(weights, {20000, 4}), 2);
    check_shares(select(pairs, 1, 1), {0, 0.25, 0.4, 0.35});
    CHECK(all(select(pairs, 1, 0) != select(pairs, 1, 1)).item<bool>());

    // Neighbours, the two ranks' halves and successive draws are independent.
    for (const DTensor& other : {roll(normal, 1, 1), roll(normal, 100, 1), randn_like(normal)}) {
      CHECK_LT(std::abs(mean(normal * other).item<double>()), 0.035);
    }
  });
}

RANKS_TEST("a saved generator state repeats the draws") {
  on_ranks({3}, [](World& world) {
    const DeviceMesh mesh(world, {3});
    manual_seed(3);
    const Tensor first = whole(rand({5}, mesh));
    const GeneratorState saved = generator_state();
    const Tensor second = whole(rand({5}, mesh));
    CHECK(!identical(first, second));
    set_generator_state(saved);
    CHECK(identical(whole(rand({5}, mesh, {Shard(0)})), second));
    manual_seed(4);
    CHECK(!identical(whole(rand({5}, mesh)), first));
  });
}

RANKS_TEST("replicas stay equal after only some ranks have drawn on a smaller mesh") {
  on_ranks({4}, [](World& world) {
    const DeviceMesh mesh(world, {{"stage", 2}, {"tp", 2}});
    manual_seed(3);
    if (mesh.coordinate("stage") == 1) rand({4}, mesh["tp"]);
    const Tensor next = rand({4}, mesh).local();
    set_generator_state({3, 1});
    CHECK(identical(next, rand({4}, mesh.local()).local()));
  });
}

TEST_CASE("a slice whose ranks have made different numbers of draws is refused") {
  const auto draws = [](bool in_step) {
    return simulate(4, [&](World& world) {
      const DeviceMesh mesh(world, {{"dp", 2}, {"tp", 2}});
      if (world.rank() == 0) rand({4}, mesh.local());
      if (in_step) rand({}, mesh);
      return rand({4}, mesh["tp"]).to_vector<float>();
    });
  };
  CHECK_ERROR(draws(false), "rand", "0 and 1 draws", "root", "generator_state");
  CHECK_EQ(draws(true)[0], draws(true)[3]);
}

RANKS_TEST("a draw for a rank's part of a cut tensor is refused, unless the rank has seeded it") {
  on_ranks({2, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1});
    const DTensor x = ones({6, 5}, mesh, {Shard(0)});
    const auto mapped = [](const DTensor& input, DTensor (*function)(const DTensor&)) {
      const auto one = [&](const std::vector<DTensor>& in) { return std::vector{function(in[0])}; };
      return local_map(one, {input}, {.results = {input.placements()}})[0];
    };
    const auto drop = [](const DTensor& part) { return dropout(exp(part), 0.5); };
    CHECK_ERROR(mapped(x, drop), "dropout", "local_map", "manual_seed");
    CHECK_ERROR(mapped(x, [](const DTensor& part) { return randn(part.shape(), part.mesh()); }),
                "randn", "local_map");
    CHECK_ERROR(bernoulli(ones_like(x.to_local())), "bernoulli", "to_local");
    const DTensor heads = reshape(x.to_local(), {1, 1, -1, 5});
    CHECK_ERROR(attention(heads, heads, heads, {.dropout = 0.5}), "attention", "to_local");

    // What every rank draws alike is right as it is.
    const auto scale = [](const DTensor& part) { return part * rand({5}, part.mesh()); };
    manual_seed(1);
    const std::vector<DTensor> found = {mapped(x, scale), mapped(ones({4}, mesh), drop)};
    manual_seed(1);
    CHECK(allclose(found[0], scale(x)));
    CHECK(allclose(found[1], drop(ones({4}, mesh))));

    const DTensor own = x.to_local();
    manual_seed(world.rank());
    CHECK_NOTHROW(dropout(own, 0.5));
    manual_seed(0);
  });
}

RANKS_TEST("ranks with different seeds get an error") {
  on_ranks({2}, [](World& world) {
    manual_seed(10 + world.rank());
    CHECK_ERROR(randn({4}, DeviceMesh(world, {2})), "randn", "10", "11", "manual_seed");
    manual_seed(0);
  });
}

TEST_CASE("a rank draws only its own part") {
  simulate(4, [](World& world) {
    const DTensor x = randn({400, 100}, DeviceMesh(world, {4}), {Shard(0)});
    CHECK_LT(memory_stats().peak_bytes, x.local().nbytes() + 1024);
  });
}

}  // namespace
}  // namespace tessera::testing
