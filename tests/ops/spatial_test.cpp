#include "tessera/base/rank_context.h"

#include "tests/ops/field_support.h"

namespace tessera::testing {
namespace {

/// The index that place `at` of a padded dim shows, or -1.
int64_t shown_index(int64_t at, int64_t extent, PadMode mode) {
  while (at < 0 || at >= extent) {
    if (mode == PadMode::zeros) return -1;
    if (mode == PadMode::replicate || extent == 1) return at < 0 ? 0 : extent - 1;
    if (mode == PadMode::circular) at += at < 0 ? extent : -extent;
    if (mode == PadMode::reflect) at = at < 0 ? -at : 2 * extent - 2 - at;
  }
  return at;
}

/// The indices first, first + step, ... of `dim`, picked one by one.
DTensor picked(const DTensor& x, int dim, int64_t first, int64_t step, int64_t count,
               PadMode mode) {
  std::vector<DTensor> rows;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t index = shown_index(first + i * step, x.size(dim), mode);
    rows.push_back(narrow(x, dim, std::max<int64_t>(index, 0), 1) * (index < 0 ? 0 : 1));
  }
  return cat(rows, dim);
}

struct DrawnConv {
  explicit DrawnConv(Dice& dice)
      : groups(1 + dice.below(2)), mode(static_cast<PadMode>(dice.below(4))) {
    x = {1 + dice.below(3), groups * (1 + dice.below(3))};
    w = {groups * (1 + dice.below(3)), x[1] / groups};
    for (int i = 0; i < 2; ++i) {
      w.push_back(1 + dice.below(4));
      stride.push_back(1 + dice.below(4));
      dilation.push_back(1 + dice.below(3));
      padding.push_back(dice.below(4));
      x.push_back(std::max<int64_t>(dilation[i] * (w.back() - 1) + 1 - 2 * padding[i], 1) +
                  dice.below(9));
    }
  }

  /// A sum of products over the taps.
  DTensor by_taps(const DTensor& input, const DTensor& weight) const {
    DTensor y;
    for (int64_t tap = 0; tap < w[2] * w[3]; ++tap) {
      const Shape k = {tap / w[3], tap % w[3]};
      DTensor shifted = input;
      for (int i = 0; i < 2; ++i) {
        const int64_t count =
            (x[2 + i] + 2 * padding[i] - dilation[i] * (w[2 + i] - 1) - 1) / stride[i] + 1;
        shifted = picked(shifted, 2 + i, k[i] * dilation[i] - padding[i], stride[i], count, mode);
      }
      const DTensor matrix = unflatten(select(select(weight, 3, k[1]), 2, k[0]), 0, {groups, -1});
      const DTensor term =
          flatten(einsum("ngchw,goc->ngohw", {unflatten(shifted, 1, {groups, -1}), matrix}), 1, 2);
      y = y.defined() ? y + term : term;
    }
    return y;
  }

  int64_t groups;
  PadMode mode;
  Shape x, w, stride, dilation, padding;
};

std::vector<Tensor> with_both_gradients(const DTensor& y, const DTensor& x, const DTensor& w) {
  const std::vector<DTensor> grads = grad(sum(sin(y)), {x, w});
  return {values_of(y), values_of(grads[0]), values_of(grads[1])};
}

RANKS_TEST("convolutions and their gradients are sums over taps, on any cuts") {
  on_ranks({4, 6}, [](World& world) {
    const DeviceMesh mesh(world, {-1, 2});
    Dice dice(world.size());
    for (int round = 0; round < seed_count(40); ++round) {
      const DrawnConv c(dice);
      const DType dtype = round % 2 == 0 ? DType::float32 : DType::float64;
      const DTensor x = to(field(c.x, 1, mesh, any_cuts(dice, mesh, 4)), dtype).requires_grad();
      const DTensor w = to(field(c.w, 2, mesh, any_cuts(dice, mesh, 4)), dtype).requires_grad();
      INFO(to_string(x.layout()), to_string(w.layout()), " round ", round);
      const auto found = with_both_gradients(
          conv2d(x, w, {}, {c.stride, c.padding, c.dilation, c.groups, c.mode}), x, w);
      const DTensor whole_x = field(c.x, 1, mesh.local()).requires_grad();
      const DTensor whole_w = field(c.w, 2, mesh.local()).requires_grad();
      const auto wanted = with_both_gradients(c.by_taps(whole_x, whole_w), whole_x, whole_w);
      for (int i = 0; i < 3; ++i)
        CHECK_LT(distance(found[i], wanted[i]), round % 2 == 0 ? 1e-3 : 1e-10);
    }
  });
}

TEST_CASE("convolutions of long rows are sums over taps, for any channels and width") {
  simulate(2, [](World& world) {
    const DeviceMesh mesh(world, {2});
    Dice dice(1);
    for (int round = 0; round < seed_count(12); ++round) {
      DrawnConv c(dice);
      // Strides leave the input's gradient in phases, whose rows are not dense.
      c.stride[1] = round % 4 == 3 ? 2 : 1;
      c.x[3] = 200 * c.stride[1] + dice.below(60);
      c.w[0] = c.groups * (1 + dice.below(11));
      const Placements cut = {round % 2 == 0 ? Shard(2) : Shard(0)};
      const DTensor x = to(field(c.x, 1, mesh, cut), DType::float32).requires_grad();
      const DTensor w = to(field(c.w, 2, mesh) / 8, DType::float32).requires_grad();
      INFO(to_string(c.x), to_string(c.w), " round ", round);
      const auto found = with_both_gradients(
          conv2d(x, w, {}, {c.stride, c.padding, c.dilation, c.groups, c.mode}), x, w);
      const DTensor whole_x = field(c.x, 1, mesh.local()).requires_grad();
      const DTensor whole_w = (field(c.w, 2, mesh.local()) / 8).requires_grad();
      const auto wanted = with_both_gradients(c.by_taps(whole_x, whole_w), whole_x, whole_w);
      for (int i = 0; i < 3; ++i) CHECK_LT(distance(found[i], wanted[i]), i < 2 ? 1e-5 : 1e-3);
    }
  });
}

TEST_CASE("a convolution of long rows in one and three dims is its float64 result, on threads") {
  simulate(1, [](World& world) {
    const DeviceMesh mesh(world, {1});
    RankContext::current().threads = 3;
    for (const Shape& x_shape : {Shape{2, 6, 9001}, Shape{1, 6, 4, 5, 203}}) {
      const bool is_flat = x_shape.size() == 3;
      const auto results_in = [&](DType dtype) {
        const DTensor x = to(field(x_shape, 1, mesh), dtype).requires_grad();
        const Shape w_shape = is_flat ? Shape{18, 3, 5} : Shape{18, 3, 2, 3, 2};
        const DTensor w = to(field(w_shape, 2, mesh) / 8, dtype).requires_grad();
        const ConvOptions options{.padding = 1, .groups = 2};
        return with_both_gradients((is_flat ? conv1d : conv3d)(x, w, {}, options), x, w);
      };
      const auto found = results_in(DType::float32);
      const auto wanted = results_in(DType::float64);
      for (int i = 0; i < 3; ++i) CHECK_LT(distance(found[i], wanted[i]), i < 2 ? 1e-5 : 1e-2);
    }
  });
}

TEST_CASE("a convolution in many tiles is that in one, in every floating dtype") {
  simulate(2, [](World& world) {
    const DeviceMesh mesh(world, {2});
    DrawnConv c = [] {
      Dice dice(0);
      return DrawnConv(dice);
    }();
    std::tie(c.groups, c.mode, c.x, c.w) =
        std::tuple(1, PadMode::zeros, Shape{2, 9, 90, 301}, Shape{17, 9, 3, 2});
    std::tie(c.stride, c.dilation, c.padding) = std::tuple(Shape{2, 1}, Shape{1, 2}, Shape{1, 2});
    const DTensor whole_x = field(c.x, 1, mesh.local()).requires_grad();
    const DTensor whole_w = (field(c.w, 2, mesh.local()) / 8).requires_grad();
    const auto wanted = with_both_gradients(c.by_taps(whole_x, whole_w), whole_x, whole_w);
    for (const auto& [dtype, most] :
         {std::pair(DType::float64, 1e-10), {DType::float32, 1e-4}, {DType::float16, 3e-2}}) {
      const DTensor x = to(field(c.x, 1, mesh, {Shard(2)}), dtype).requires_grad();
      const DTensor w = to(field(c.w, 2, mesh) / 8, dtype).requires_grad();
      const auto found =
          with_both_gradients(conv2d(x, w, {}, {c.stride, c.padding, c.dilation}), x, w);
      // The weights' gradient is a sum of 27,000 terms.
      for (int i = 0; i < 3; ++i)
        CHECK_LT(distance(found[i], wanted[i]), i < 2 ? most : 100 * most);
    }
  });
}

TEST_CASE("a convolution with backward peaks below five times its input shard") {
  for (const DType dtype : {DType::float32, DType::float64}) {
    simulate(2, [&](World& world) {
      const DeviceMesh mesh(world, {2});
      const int64_t before = memory_stats().bytes_in_use;
      const DTensor x = randn({1, 16, 256, 256}, mesh, {Shard(2)}, {dtype}).requires_grad();
      const DTensor w = randn({16, 16, 3, 3}, mesh, {}, {dtype}).requires_grad();
      const DTensor bias = randn({16}, mesh, {}, {dtype}).requires_grad();
      reset_peak_memory();
      const DTensor y = conv2d(x, w, bias, {.padding = 1});
      backward(y, {.grad = ones_like(y)});
      const double shards = static_cast<double>(memory_stats().peak_bytes - before) /
                            static_cast<double>(x.local().nbytes());
      INFO(shards);
      CHECK_GT(shards, 4);
      CHECK_LT(shards, 5);
    });
  }
}

TEST_CASE("sweeps of a stencil leave the shards balanced") {
  for (const Shape& grid : {Shape{4, 1}, Shape{3, 2}}) {
    simulate(static_cast<int>(numel(grid)), [&](World& world) {
      const DeviceMesh mesh(world, {static_cast<int>(grid[0]), static_cast<int>(grid[1])});
      const DTensor kernel = ones({1, 1, 2, 4}, mesh, {}, {DType::float64}) / 8;
      const std::function<DTensor(const DTensor&)> sweeps[] = {
          [](const DTensor& u) {
            return pad(0.5 * (narrow(u, 0, 0, 48) + narrow(u, 0, 2, 48)), 0, 1, 1);
          },
          [](const DTensor& u) {
            return pad(0.5 * (narrow(u, 0, 1, 49) + narrow(u, 0, 0, 49)), 0, 0, 1);
          },
          [](const DTensor& u) {
            const auto at = [&](int row, int column) {
              return narrow(narrow(u, 0, row, 48), 1, column, 19);
            };
            return pad(pad(0.25 * (at(0, 1) + at(2, 1) + at(1, 0) + at(1, 2)), 0, 1, 1), 1, 1, 1);
          },
          [&](const DTensor& u) {
            return conv2d(
                pad(pad(u, 0, 1, 0, PadMode::circular), 1, 3, 0, PadMode::reflect).unsqueeze(0),
                kernel)[0];
          }};
      for (const auto& sweep : sweeps) {
        DTensor u = field({50, 21}, 1, mesh, {Shard(0), Shard(1)});
        for (int i = 0; i < 1000; ++i) u = sweep(u);
        INFO("sweep ", &sweep - sweeps);
        CHECK_LE(u.local().size(0), detail::ceil_div(50, grid[0]) + 2);
        CHECK_LE(u.local().size(1), detail::ceil_div(21, grid[1]) + 3);
      }
    });
  }
}

RANKS_TEST("padding and with_halo reach over several ranks, and send gradients back") {
  on_ranks({4}, [](World& world) {
    const DeviceMesh mesh(world, {4});
    for (const PadMode mode :
         {PadMode::zeros, PadMode::circular, PadMode::reflect, PadMode::replicate}) {
      const DTensor x =
          field({5, 3}, 1, mesh, {Shard(0, Split::sizes({1, 0, 3, 1}))}).requires_grad();
      const DTensor whole = field({5, 3}, 1, mesh.local()).requires_grad();
      const auto check = [&](const DTensor& found, const DTensor& wanted) {
        CHECK_LT(distance(values_of(found), values_of(wanted)), 1e-12);
        CHECK_LT(distance(values_of(grad(sum(sin(found)), {x})[0]),
                          values_of(grad(sum(sin(wanted)), {whole})[0])),
                 1e-12);
      };
      check(pad(x, 0, 7, 12, mode), picked(whole, 0, -7, 1, 24, mode));
      const DTensor own = with_halo(x, {2, 1}, mode);
      const int64_t rows = x.local().size(0);
      const DTensor corners =
          narrow(narrow(own, 0, 0, rows), 1, 0, 3) * narrow(narrow(own, 0, 4, rows), 1, 2, 3);
      const auto shifted = [&](int by_rows, int by_columns) {
        return picked(picked(whole, 0, by_rows, 1, 5, mode), 1, by_columns, 1, 3, mode);
      };
      check(from_local(corners, mesh, {Shard(0)}), shifted(-2, -1) * shifted(2, 1));
    }
  });
}

/// y[i] = x[2i - 2] - x[2i + 2] on a ring, and its transpose.
template <bool transposed>
Rule difference_rule(const Signature& call) {
  const int64_t extent = transposed ? 2 * call.shapes[0][0] : call.shapes[0][0];
  Rule rule;
  const Rule::Factor i = rule.free(extent / 2);
  const Rule::Dim ring = Rule::Dim::sliding(i, {.extent = extent,
                                                .size = 2,
                                                .stride = 2,
                                                .dilation = 4,
                                                .padding = 2,
                                                .edge = PadMode::circular});
  return transposed ? rule.operand({i}).result({ring}, call.dtypes[0]).linear_in({0})
                    : rule.operand({ring}).result({i}, call.dtypes[0]).linear_in({0});
}

TEST_CASE("a user's op with a sliding dim gets its window, and its gradient is sent back") {
  const OpDefinition<> spread({.name = "spread",
                               .rule = difference_rule<true>,
                               .kernel = [](const Call& call, NoAttributes) {
                                 const std::vector<double> g = call[0].to_vector<double>();
                                 std::vector<double> window(call.shape()[0]);
                                 for (size_t i = 0; i < g.size(); ++i)
                                   window[2 * i] += g[i], window[2 * i + 4] -= g[i];
                                 return Tensor::from(window);
                               }});
  const OpDefinition<> difference(
      {.name = "difference",
       .rule = difference_rule<false>,
       .kernel =
           [](const Call& call, NoAttributes) {
             const std::vector<double> window = call[0].to_vector<double>();
             std::vector<double> y(call.shape()[0]);
             for (size_t i = 0; i < y.size(); ++i) y[i] = window[2 * i] - window[2 * i + 4];
             return Tensor::from(y);
           },
       .gradient = [&](const OpBackward& backward, NoAttributes) -> Gradients {
         return {spread({backward.grad()})};
       }});
  const Tensor x = Tensor::from<double>({1, 2, 4, 8, 16, 32, 64, 128, 256, 512});
  const RuleReport report =
      check_rule([&](const std::vector<DTensor>& in) { return difference.apply(in); }, {x});
  CHECK_MESSAGE(report.passed(), to_string(report));
  simulate(3, [&](World& world) {
    const StrictMode strict;
    const DTensor y = difference({distribute_tensor(x, DeviceMesh(world, {3}), {Shard(0)})});
    CHECK_EQ(y.to_vector<double>(), std::vector<double>{252, -15, -60, -240, 63});
  });
}

struct SmallNetwork : nn::Sequential {
  SmallNetwork() {
    emplace_back<nn::Conv2d>(2, 4, 3,
                             nn::ConvLayerOptions{.padding = 1, .padding_mode = PadMode::circular});
    emplace_back<nn::BatchNorm2d>(4);
    emplace_back<nn::MaxPool2d>(3, PoolOptions{.stride = 2, .padding = 1});
    emplace_back<nn::ConvTranspose2d>(
        4, 6, 2, nn::ConvLayerOptions{.stride = 2, .groups = 2, .output_padding = {1, 0}});
    emplace_back<nn::GroupNorm>(3, 6);
    emplace_back<nn::Pad>(1, PadMode::reflect);
    emplace_back<nn::Upsample>(2, Interpolation::linear);
    emplace_back<nn::AvgPool2d>(3);
    emplace_back<nn::AdaptiveAvgPool2d>(PerDim{3, 1});
  }
};

RANKS_TEST("layers for images train as on one rank, with plans, full sharding and recomputation") {
  const auto train = [](const DeviceMesh& mesh, bool recomputes) {
    const SmallNetwork model;
    nn::parallelize(model, mesh["tp"], {{"0", nn::ColumnWise()}});
    nn::fully_shard(model, mesh["rows"]);
    manual_seed(1);
    nn::initialize(model, mesh);
    nn::SGD optimizer(model.parameters(), {.lr = 0.1});
    const DTensor x = randn({3, 2, 11, 6}, mesh, {Shard(2), Replicate()});
    const auto loss = [&](const std::vector<DTensor>& in) { return mean(sin(model(in[0]))); };
    for (int step = 0; step < 3; ++step) {
      backward(recomputes ? recompute(loss, {x}, {.cheap_ops_only = step == 1}) : loss({x}));
      optimizer.step();
      optimizer.zero_grad();
    }
    model.eval();
    return values_of(model(x));
  };
  Tensor alone;
  simulate(1, [&](World& world) {
    alone = train(DeviceMesh(world, {{"rows", 1}, {"tp", 1}}), false);
  });
  on_ranks({4, 6}, [&](World& world) {
    CHECK_LT(distance(train(DeviceMesh(world, {{"rows", -1}, {"tp", 2}}), true), alone), 1e-4);
  });
}

TEST_CASE("no gradient is lost to a max pool's padding, or doubled by replicas under with_halo") {
  simulate(4, [](World& world) {
    const DeviceMesh mesh(world, {2, 2});
    const Placements rows = {Shard(0), Replicate()};
    const DTensor x = full({5}, -INFINITY, mesh, rows).requires_grad();
    CHECK_EQ(grad(sum(max_pool1d(x, 4, {.stride = 2, .padding = 2})), {x})[0].to_vector<float>(),
             std::vector<float>{2, 0, 1, 0, 0});
    const DTensor wide = with_halo(x, {1}, PadMode::circular, rows);
    CHECK_EQ(grad(sum(from_local(wide, mesh, rows)), {x})[0].to_vector<float>(),
             std::vector<float>{2, 1, 2, 2, 2});
  });
}

TEST_CASE("BatchNorm keeps running statistics as PyTorch does") {
  simulate(2, [](World& world) {
    const DeviceMesh mesh(world, {2});
    const nn::BatchNorm norm(1);
    nn::initialize(norm, mesh);
    const DTensor x = distribute_tensor(Tensor::from<float>({1, 2, 6}, {3, 1}), mesh, {Shard(0)});
    norm(x);
    CHECK_EQ(norm.running_mean.stored().item<float>(), doctest::Approx(0.3));
    CHECK_EQ(norm.running_var.stored().item<float>(), doctest::Approx(1.6));
    norm.eval();
    CHECK_EQ(norm(x)[2].item<float>(), doctest::Approx(5.7 / std::sqrt(1.6)));
    norm.train();
    CHECK_ERROR(nn::run_pipeline(norm, nn::PipelineSchedule::one_f_one_b(1, 2), 3,
                                 [&](const nn::MicroBatch& part) { return sum(norm(part.of(x))); }),
                "batch_norm", "micro-batch");
  });
}

TEST_CASE("spatial ops name what is wrong with their arguments") {
  simulate(1, [](World& world) {
    const DeviceMesh mesh(world, {1});
    const DTensor x = ones({1, 4, 5, 5}, mesh);
    const DTensor w = ones({6, 4, 3, 3}, mesh);
    CHECK_ERROR(conv2d(x, w, {}, {.groups = 2}), "conv2d", "[6, 4, 3, 3]", "2 groups");
    CHECK_ERROR(conv2d(x, w, {}, {.stride = 0}), "conv2d", "stride");
    CHECK_ERROR(conv2d(x, w, {}, {.padding = {1, 2, 3}}), "conv2d", "padding", "2 dims");
    CHECK_ERROR(conv2d(x, w, {}, {.dilation = 3}), "conv2d", "no result");
    CHECK_ERROR(conv2d(x, to(w, DType::float64)), "conv2d", "float64");
    CHECK_ERROR(conv_transpose2d(x, transpose(w, 0, 1), {}, {.output_padding = 1}),
                "output_padding");
    CHECK_ERROR(max_pool2d(x, 2, {.padding = 2}), "max_pool2d", "half");
    CHECK_ERROR(interpolate(x, 0), "interpolate", "size");
    CHECK_ERROR(group_norm(x, 3), "group_norm", "3 groups");
    CHECK_ERROR(with_halo(x, {1}), "with_halo", "each dim");
  });
}

}  // namespace
}  // namespace tessera::testing
