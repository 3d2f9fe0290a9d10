// Bags, sparse gradients and row-wise Adagrad.

#include <cmath>

#include "tessera/tessera.h"
#include "tessera/testing/meshes.h"

#include "tests/support/dice.h"
#include "tests/support/drawn_layout.h"
#include "tests/support/testing.h"
#include "tests/support/traffic.h"

namespace tessera::testing {
namespace {

using Mode = EmbeddingBagMode;

DTensor from_own(const Tensor& whole, const DeviceMesh& mesh, const Placements& placements) {
  return distribute_tensor(whole, mesh, placements, {.from_own_copy = true});
}

Tensor whole_of(const DTensor& x) { return x.detach().full_tensor().local(); }

/// Bags with their result and the gradients of its sum, worked out by loops.
struct DrawnBags {
  static constexpr int64_t kRows = 7;
  static constexpr int64_t kWidth = 3;
  static constexpr int64_t kPadding = 2;

  explicit DrawnBags(Dice& dice) : mode(Mode(dice.below(3))), pads(dice.one_in(3)) {
    for (double& value : table) value = dice.below(5) - 2;
    for (int bags = dice.below(6); bags > 0; --bags) {
      offsets.push_back(std::ssize(indices));
      for (int size = dice.pick<int>({0, 1, 2, 5, 600}); size > 0; --size) {
        indices.push_back(dice.below(kRows));
        weights.push_back(mode == Mode::sum ? dice.below(4) - 1 : 1);
      }
      weights_grad.resize(indices.size());
      for (int64_t column = 0; column < kWidth; ++column) add_element(column);
    }
  }

  void add_element(int64_t column) {
    std::vector<size_t> picks;
    for (size_t pick = offsets.back(); pick < indices.size(); ++pick) {
      if (!pads || indices[pick] != kPadding) picks.push_back(pick);
    }
    const auto value = [&](size_t pick) { return table[indices[pick] * kWidth + column]; };
    if (mode == Mode::max && !picks.empty()) picks = {*std::ranges::max_element(picks, {}, value)};
    const double share = mode == Mode::mean ? 1 / static_cast<double>(picks.size()) : 1;
    result.push_back(0);
    for (const size_t pick : picks) {
      result.back() += share * weights[pick] * value(pick);
      table_grad[indices[pick] * kWidth + column] += share * weights[pick];
      weights_grad[pick] += value(pick);
    }
  }

  Mode mode;
  bool pads;
  std::vector<double> table = std::vector<double>(kRows * kWidth);
  std::vector<double> table_grad = table;
  std::vector<int64_t> indices, offsets;
  std::vector<double> weights, weights_grad, result;
};

RANKS_TEST("many short bags of wide rows are their rows' sums") {
  on_ranks({1, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1});
    const DTensor table = to(randint(-4, 5, {50, 70}, mesh, {Shard(0)}), DType::float32);
    const DTensor indices = randint(0, 50, {300, 11}, mesh);
    CHECK(identical(whole_of(embedding_bag(indices, table, {.mode = Mode::sum})),
                    whole_of(sum(embedding(indices, table), 1))));
  });
}

RANKS_TEST("bags give what loops give, on any layout") {
  on_ranks({3, 4, 6}, [](World& world) {
    for (int seed = 0; seed < seed_count(30); ++seed) {
      INFO("seed ", seed);
      Dice dice(seed * world.size());
      const DeviceMesh mesh(world, draw_mesh_shape(dice, world.size()));
      const auto placed = [&](const Tensor& x) {
        return from_own(x, mesh, DrawnLayout(dice, x.shape(), mesh.shape()).placements());
      };
      DrawnBags bags(dice);
      const Shape shape = {DrawnBags::kRows, DrawnBags::kWidth};
      const DTensor table = placed(Tensor::from(bags.table, shape)).requires_grad();
      EmbeddingBagOptions options{.mode = bags.mode,
                                  .include_last_offset = dice.one_in(3),
                                  .sparse = bags.mode != Mode::max && dice.one_in(2)};
      if (bags.pads) options.padding_idx = DrawnBags::kPadding - DrawnBags::kRows;
      if (bags.mode == Mode::sum)
        options.per_sample_weights = placed(Tensor::from(bags.weights)).requires_grad();
      if (options.include_last_offset) bags.offsets.push_back(std::ssize(bags.indices));
      const DTensor indices =
          placed(Tensor::from(bags.indices).to(dice.one_in(2) ? DType::int32 : DType::int64));
      const DTensor y = embedding_bag(indices, table, placed(Tensor::from(bags.offsets)), options);
      backward(sum(y));
      CHECK_LT(distance(whole_of(flatten(y)), Tensor::from(bags.result)), 1e-9);
      CHECK_LT(distance(whole_of(table.grad()), Tensor::from(bags.table_grad, shape)), 1e-9);
      CHECK_EQ(table.grad().placements(), table.placements());
      if (bags.mode != Mode::sum) continue;
      CHECK_EQ(
          distance(whole_of(options.per_sample_weights.grad()), Tensor::from(bags.weights_grad)),
          0);
    }
  });
}

TEST_CASE("wide rows are summed in every column, in every type") {
  simulate(2, [](World& world) {
    const DeviceMesh mesh(world, {2});
    const DTensor ids = randint(0, 9, {7, 5}, mesh);
    for (const DType dtype : {DType::bfloat16, DType::float32, DType::float64}) {
      const DTensor table = randint(-3, 4, {9, 135}, mesh, {Shard(0)}, {.dtype = dtype});
      const DTensor weights = randint(-2, 3, {7, 5}, mesh, {}, {.dtype = dtype});
      CHECK_EQ(embedding_bag(ids, table, {Mode::sum, weights}).to_vector<double>(),
               sum(embedding(ids, table) * unsqueeze(weights, 2), 1).to_vector<double>());
    }
  });
}

TEST_CASE("a long bag and a much used row are summed accurately") {
  simulate(1, [](World& world) {
    const DeviceMesh mesh(world, {1});
    const DTensor table = full({2, 1}, 1.1, mesh).requires_grad();
    const DTensor ids = ones({1, 200'000}, mesh, {}, {.dtype = DType::int64});
    const DTensor y = embedding_bag(ids, table, {.mode = Mode::sum});
    backward(y * 1.1);
    CHECK_LT(std::abs(y.item<double>() - 220'000), 1);
    CHECK_LT(std::abs(table.grad()[1].item<double>() - 220'000), 1);
  });
}

RANKS_TEST("a sparse step moves and holds what the batch touches, and not the table") {
  on_ranks({4}, [](World& world) {
    const DeviceMesh mesh(world, {{"dp", 2}, {"tp", 2}});
    for (const DTensor& table :
         {zeros({100'000, 8}, mesh), zeros({100'000, 8}, mesh, {Replicate(), Shard(0)}),
          zeros({100'000, 8}, mesh, {Replicate(), Shard(1)}),
          zeros({100'000, 8}, mesh["tp"], {Shard(0)})}) {
      table.requires_grad();
      nn::RowWiseAdagrad optimizer({table});
      const DTensor ids = randint(0, 100'000, {20, 4}, mesh, {Shard(0), Replicate()});
      for (int step = 0; step < 2; ++step) {
        const int64_t held = memory_stats().bytes_in_use;
        reset_peak_memory();
        const Traffic traffic;
        backward(sum(embedding(ids, table, {.sparse = true})));
        backward(sum(embedding_bag(ids, table, {.sparse = true})));
        optimizer.step();
        optimizer.zero_grad();
        CHECK_LT(traffic.bytes, 8'000);
        // The first step makes the accumulators.
        if (step > 0) CHECK_LT(memory_stats().peak_bytes - held, 50'000);
      }
    }
  });
}

/// One step of row-wise Adagrad at the rate 0.5, by loops.
void adagrad_step(std::vector<double>& table, std::vector<double>& squares,
                  const std::vector<double>& grad) {
  const size_t width = table.size() / squares.size();
  for (size_t row = 0; row < squares.size(); ++row) {
    for (size_t i = row * width; i < (row + 1) * width; ++i)
      squares[row] += grad[i] * grad[i] / static_cast<double>(width);
    for (size_t i = row * width; i < (row + 1) * width; ++i)
      table[i] -= 0.5 * grad[i] / (std::sqrt(squares[row]) + 1e-10);
  }
}

RANKS_TEST("sparse gradients train as dense ones do, whatever else touches them") {
  enum class Also : uint8_t {
    nothing,
    read_on_one_rank,
    clipped,
    tied,
    put_off,
    hooked,
    recomputed,
    count
  };
  on_ranks({4, 6}, [](World& world) {
    const DeviceMesh mesh(world, {{"dp", 2}, {"tp", -1}});
    for (int variant = 0; variant < 3 * static_cast<int>(Also::count); ++variant) {
      INFO("variant ", variant);
      const auto also = Also(variant / 3);
      const Placement cut = Placements{Replicate(), Shard(0), Shard(1)}[variant % 3];
      manual_seed(variant);
      const TensorOptions doubles{.dtype = DType::float64};
      const DTensor table = variant % 2 == 0 ? randn({11, 4}, mesh, {Replicate(), cut}, doubles)
                                             : randn({11, 4}, mesh["tp"], {cut}, doubles);
      table.requires_grad();
      if (also == Also::hooked) register_hook(table, [](const DTensor& g) { return g * 2; });
      nn::RowWiseAdagrad optimizer({table}, {.lr = 0.5, .initial_accumulator_value = 0.25});
      std::vector<double> wanted = table.to_vector<double>();
      std::vector<double> squares(11, 0.25);
      for (int step = 0; step < 3; ++step) {
        const DTensor dense = table.detach().requires_grad();
        for (int part = 0; part < 2; ++part) {
          const DTensor ids = randint(0, 11, {3, 2}, mesh, {Shard(0), Replicate()});
          const auto loss_of = [&](const DTensor& weight, bool sparse) {
            const DTensor rows = embedding(ids, weight, {.padding_idx = 1, .sparse = sparse});
            return sum(sin(also == Also::tied && part == step % 2 ? linear(rows, weight) : rows));
          };
          backward(loss_of(dense, false) * (also == Also::hooked ? 2 : 1));
          backward(
              also == Also::recomputed
                  ? recompute([&](const std::vector<DTensor>& x) { return loss_of(x[0], true); },
                              {table})
                  : loss_of(table, true),
              {.reduce_gradients = also != Also::put_off || part == 1});
          if (also == Also::read_on_one_rank && world.rank() == 1) CHECK(table.grad().defined());
        }
        if (also == Also::clipped) {
          CHECK_EQ(nn::clip_grad_norm_({table}, 0.5),
                   doctest::Approx(nn::clip_grad_norm_({dense}, 0.5)));
        }
        adagrad_step(wanted, squares, dense.grad().to_vector<double>());
        optimizer.step();
        optimizer.zero_grad();
        CHECK_FALSE(table.grad().defined());
        CHECK_LT(distance(whole_of(table), Tensor::from(wanted, {11, 4})), 1e-9);
      }
    }
  });
}

TEST_CASE("a bag layer trains alike under plans, full sharding and mixed precision") {
  for (const int variant : {0, 1, 2, 3}) {
    const Comparison same = compare_with_one_rank(
        [&](const DeviceMesh& mesh) {
          const nn::EmbeddingBag layer(13, 5,
                                       {.mode = Mode::sum, .padding_idx = 0, .sparse = true});
          nn::parallelize(layer, mesh["tp"],
                          {variant == 1 ? nn::PlanEntry{"", nn::ColumnWise()}
                                        : nn::PlanEntry{"", nn::RowWise()}});
          if (variant == 2) nn::fully_shard(layer, mesh["dp"]);
          if (variant == 3) nn::mixed_precision(layer, DType::bfloat16);
          nn::initialize(layer, mesh);
          nn::RowWiseAdagrad optimizer(layer.parameters(),
                                       {.lr = 0.1, .initial_accumulator_value = 1});
          const Placements batch = {Shard(0), Replicate()};
          for (int step = 0; step < 2; ++step) {
            const DTensor ids = randint(0, 13, {9}, mesh, batch);
            const DTensor y = layer(ids, arange(0, 9, 2, mesh, batch), rand({9}, mesh, batch));
            backward(sum(sin(y)) + sum(layer(unflatten(ids, 0, {3, 3}))));
            optimizer.step();
            optimizer.zero_grad();
          }
          return layer.weight.stored();
        },
        {.meshes = {{{{"dp", 2}, {"tp", 3}}}}, .tolerance = variant == 3 ? 0.02 : 1e-5});
    CHECK_MESSAGE(same.passed(), variant, ": ", same.message);
  }
}

TEST_CASE("bad bags are refused with their values") {
  simulate(1, [](World& world) {
    const DeviceMesh mesh(world, {1});
    const DTensor table = ones({4, 3}, mesh);
    const DTensor ids = arange(4, mesh);
    const auto offsets = [&](const std::vector<int64_t>& list) {
      return from_own(Tensor::from(list), mesh, {Replicate()});
    };
    CHECK_ERROR(embedding_bag(ids, table), "embedding_bag", "[4]", "offsets");
    CHECK_ERROR(embedding_bag(ids + 1, table, offsets({0})), "embedding_bag", "index 4");
    CHECK_ERROR(embedding_bag(ids, table, offsets({0, int64_t{1} << 32})), "offsets", "4294967296");
    CHECK_ERROR(embedding_bag(ids, table, offsets({0, 3, 2})), "ascend");
    CHECK_ERROR(embedding_bag(ids, table, offsets({1})), "first offset");
    CHECK_ERROR(embedding_bag(ids, table, offsets({0, 3}), {.include_last_offset = true}),
                "last offset", "4");
    CHECK_ERROR(embedding_bag(ids, table, offsets({0}), {.per_sample_weights = ids}), "mode sum");
    CHECK_ERROR(embedding_bag(ids, table, offsets({0}), {Mode::sum, ids}), "int64[4]",
                "float32[4]");
    CHECK_ERROR(embedding_bag(ids, table, offsets({0}), {.mode = Mode::max, .sparse = true}), "max",
                "sparse");
    CHECK_ERROR(nn::RowWiseAdagrad({table}, {.eps = 0}), "RowWiseAdagrad", "eps 0");
  });
}

}  // namespace
}  // namespace tessera::testing
