// Indexing, selections and sorts against plain loops. The manual's idioms compare them with
// PyTorch.

#include <limits>
#include <numeric>

#include "tessera/tessera.h"

#include "tests/support/dice.h"
#include "tests/support/drawn_layout.h"
#include "tests/support/testing.h"
#include "tests/support/traffic.h"

namespace tessera::testing {
namespace {

using indexing::Ellipsis;
using indexing::None;
using indexing::Slice;
using Numbers = std::vector<int64_t>;

DTensor placed(const Tensor& whole, const DeviceMesh& mesh, const Placements& placements) {
  return distribute_tensor(whole, mesh, placements, {.from_own_copy = true});
}

DTensor placed_at_random(Dice& dice, const Tensor& whole, const DeviceMesh& mesh) {
  return placed(whole, mesh, DrawnLayout(dice, whole.shape(), mesh.shape()).placements());
}

Numbers drawn_numbers(Dice& dice, int64_t count, int64_t below) {
  Numbers numbers(count);
  for (int64_t& number : numbers) number = dice.below(below);
  return numbers;
}

RANKS_TEST("selections give what a loop gives, on any layout") {
  on_ranks({3, 4, 6}, [](World& world) {
    for (int seed = 0; seed < seed_count(20); ++seed) {
      INFO("seed ", seed);
      Dice dice(seed);
      const DeviceMesh mesh(world, draw_mesh_shape(dice, world.size()));
      const Shape shape = draw_shape(dice, 3);
      const Numbers values = drawn_numbers(dice, numel(shape), 1 + dice.below(9));
      const DTensor x = placed_at_random(dice, Tensor::from(values, shape), mesh);
      const DTensor mask = placed_at_random(dice, Tensor::from(values, shape), mesh) % 2 == 1;

      Numbers odd;
      Numbers coordinates;
      Numbers numbered = values;
      std::map<int64_t, int64_t> counts;
      for (int64_t i = 0; i < numel(shape); ++i) {
        ++counts[values[i]];
        if (values[i] % 2 == 0) continue;
        numbered[i] = std::ssize(odd);
        odd.push_back(values[i]);
        for (const int64_t at : detail::unravel(i, shape)) coordinates.push_back(at);
      }
      CHECK_EQ(masked_select(x, mask).to_vector<int64_t>(), odd);
      CHECK_EQ(x[mask].to_vector<int64_t>(), odd);
      CHECK_EQ(nonzero(mask).to_vector<int64_t>(), coordinates);
      const DTensor turns = placed_at_random(dice, iota({std::ssize(odd)}, DType::int64), mesh);
      CHECK_EQ(masked_scatter(x, mask, turns).to_vector<int64_t>(), numbered);
      CHECK_EQ(index_put(x, {mask}, turns).to_vector<int64_t>(), numbered);

      const UniqueResults found = unique(x, {.return_inverse = true, .return_counts = true});
      Numbers distinct;
      Numbers times;
      for (const auto& [value, count] : counts) {
        distinct.push_back(value);
        times.push_back(count);
      }
      CHECK_EQ(found.values.to_vector<int64_t>(), distinct);
      CHECK_EQ(found.counts.to_vector<int64_t>(), times);
      CHECK_EQ(found.values[found.inverse].to_vector<int64_t>(), values);
    }
  });
}

RANKS_TEST("a selection stays on its rank, and only counts travel") {
  on_ranks({3}, [](World& world) {
    const DeviceMesh mesh(world, {3});
    for (const int dim : {0, 1}) {
      const DTensor x = placed(iota({6, 300}), mesh, {Shard(dim)}).requires_grad();
      const DTensor mask = x.detach() % 7 < 3;
      const int64_t own = sum(mask.to_local()).item<int64_t>();
      const Traffic traffic;
      const DTensor chosen = x[mask];
      backward(chosen, {.grad = chosen.detach()});
      CHECK_EQ(chosen.local().numel(), own);
      CHECK_EQ(traffic.names, std::vector<std::string>{"all_gather"});
      CHECK_EQ(traffic.bytes, 2 * 8 * (dim == 0 ? 1 : 6));
      CHECK(allclose(x.grad(), where(mask, x.detach(), 0)));
    }
  });
}

RANKS_TEST("a selection from a narrow matrix that is cut by columns keeps its layout small") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {2});
    const DTensor x = placed(iota({5000, 2}, DType::int64), mesh, {Shard(1)});
    const DTensor chosen = x[x % 3 == 0];
    CHECK_EQ(chosen.local_indices()[0].run_count(), 1);
    CHECK(all(chosen == arange(3334, mesh) * 3).item<bool>());
  });
}

RANKS_TEST("a rank outside the mesh passes through selections and sorts") {
  on_ranks({3}, [](World& world) {
    const DeviceMesh mesh(world, {2}, {.ranks = {2, 0}});
    DTensor x = arange(6, mesh, {Shard(0)});
    const DTensor distinct = unique(x % 4, {.return_inverse = true, .return_counts = true}).values;
    x.index_put_({x > 3}, arange(2, mesh));
    const DTensor sorted = sort(x).values;
    if (!mesh.is_member()) return;
    CHECK_EQ(distinct.to_vector<int64_t>(), Numbers{0, 1, 2, 3});
    CHECK_EQ(sorted.to_vector<int64_t>(), Numbers{0, 0, 1, 1, 2, 3});
  });
}

RANKS_TEST("a sort along a cut dim is the stable sort of each row") {
  on_ranks({2, 3, 4, 6}, [](World& world) {
    for (int seed = 0; seed < seed_count(12); ++seed) {
      INFO("seed ", seed);
      Dice dice(seed);
      const DeviceMesh mesh(world, draw_mesh_shape(dice, world.size()));
      const Shape shape = {dice.pick<int64_t>({1, 1, 2, 3, 7}),
                           dice.pick<int64_t>({1, 5, 97, 1200})};
      const bool descending = dice.one_in(2);
      std::vector<double> values;
      for (const int64_t number : drawn_numbers(dice, numel(shape), dice.pick<int>({1, 4, 5000}))) {
        values.push_back(number == 3 ? NAN : static_cast<double>(number) - 2);
      }
      Numbers wanted(values.size());
      for (int64_t row = 0; row < shape[0]; ++row) {
        const std::span order(wanted.data() + row * shape[1], shape[1]);
        std::iota(order.begin(), order.end(), 0);
        std::ranges::stable_sort(order, {}, [&](int64_t i) {
          const double value = values[row * shape[1] + i];
          return (descending ? -1 : 1) * (std::isnan(value) ? INFINITY : value);
        });
      }
      const DTensor x = placed_at_random(dice, Tensor::from(values, shape), mesh).requires_grad();
      const auto [sorted, order] = sort(x, 1, {descending});
      CHECK_EQ(order.to_vector<int64_t>(), wanted);
      CHECK(allclose(sorted.detach(), gather(x.detach(), 1, order), {.equal_nan = true}));
      backward(sorted, {.grad = order.to(DType::float64)});
      CHECK(all(x.grad() == arange_like(x, 1)).item<bool>());
    }
  });
}

TEST_CASE("what a rank receives in a sort and its gradient shrinks with the number of ranks") {
  constexpr int64_t kCount = 48'000;
  // Equal values are the hard case for splitters, and ascending ones for samples.
  for (const int64_t period : {int64_t{1}, int64_t{977}, kCount}) {
    simulate(24, [&](World& world) {
      const DeviceMesh mesh(world, {-1});
      const DTensor x =
          to(arange(kCount, mesh, {Shard(0)}) % period, DType::float64).requires_grad();
      const Traffic traffic;
      const DTensor sorted = sort(x).values;
      backward(sorted, {.grad = sorted.detach()});
      CHECK_EQ(sorted.placements(), x.placements());
      CHECK_LT(traffic.bytes, 10 * 8 * kCount / world.size());
    });
  }
}

TEST_CASE("a sort along a cut dim runs in a dry run, where a selection is refused") {
  dry_run(4, [](World& world) {
    const DTensor x = randn({1000}, DeviceMesh(world, {-1}), {Shard(0)}).requires_grad();
    backward(sum(sort(x).values));
    CHECK_EQ(x.grad().shape(), Shape{1000});
    CHECK_ERROR(x[x > 0], "index", "depends on values", "dry run");
  });
}

RANKS_TEST("index_put_ changes its target alone, in place, and keeps its placements") {
  on_ranks({2, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1});
    DTensor x = placed(iota({4, 3}, DType::bfloat16), mesh, {Shard(0)});
    const DTensor before = x[Ellipsis];
    const DTensor rows = placed(Tensor::from<int64_t>({-1, 0, 3}), mesh, {Shard(0)});
    x.index_put_({rows}, unsqueeze(arange(3, mesh), 1));
    const std::byte* storage = x.local().bytes();
    x.index_put_({Slice(None, None, 2), 1}, 9);
    const DTensor row = x[2].clone();
    x.index_put_({rows[Slice(1, 2)], Slice()}, row);
    CHECK_EQ(x.to_vector<int64_t>(), Numbers{6, 9, 8, 3, 4, 5, 6, 9, 8, 2, 2, 2});
    CHECK_EQ(x.placements(), Placements{Shard(0)});
    CHECK(x.local().bytes() == storage);
    CHECK(identical(before.full_tensor().local(), iota({4, 3}, DType::bfloat16)));
    x.index_put_({flip(arange(4, mesh), 0)}, x);
    CHECK_EQ(x.to_vector<int64_t>(), Numbers{2, 2, 2, 6, 9, 8, 3, 4, 5, 6, 9, 8});
  });
}

TEST_CASE("indexing is captured, unless a shape depends on values") {
  simulate(2, [](World& world) {
    const DeviceMesh mesh(world, {-1});
    const auto body = [](const std::vector<DTensor>& x) -> std::vector<DTensor> {
      DTensor y = x[0] * 2;
      y.index_put_({y > 9}, 0).index_put_({x[1], 1}, x[0][{x[1], 0}]);
      return {y, sort(y, 0).values};
    };
    const DTensor x = placed(iota({5, 2}), mesh, {Shard(0)});
    const auto captured = graph::capture(body, {x, arange(2, mesh)});
    const std::vector<DTensor> other = {placed(iota({5, 2}), mesh, {Shard(1)}) - 3,
                                        arange(2, mesh) - 3};
    for (const int i : {0, 1}) CHECK(allclose(captured(other)[i], body(other)[i]));
    CHECK_ERROR(
        graph::capture([](const std::vector<DTensor>& in) { return std::vector{in[0][in[0] > 1]}; },
                       {x}),
        "index", "depends on values");
  });
}

template <class T>
constexpr int kDimForms = int {
  requires(DTensor x) { x.std(T()); }  // namespace
}  // namespace tessera::testing
+ int {
  requires(DTensor x) { x.max(T()); }
}
+ int{requires(DTensor x){x.argmax(T());
}  // namespace
};  // namespace tessera::testing
static_assert(kDimForms<int> == 3 && kDimForms<int64_t> == 3);
static_assert(kDimForms<bool> == 0 && kDimForms<double> == 0);

TEST_CASE("a number that an integer tensor cannot hold is refused") {
  simulate(1, [](World& world) {
    const DeviceMesh mesh(world, {1});
    DTensor i = arange(3, mesh);
    DTensor bytes = i.to(DType::uint8);
    const double infinity = std::numeric_limits<double>::infinity();
    CHECK_ERROR(i.masked_fill_(i > 1, -infinity), "masked_fill", "int64", "-inf");
    CHECK_ERROR(i.index_put_({1}, infinity - infinity), "index_put_", "nan");
    CHECK_ERROR(i.fill_(0x1p63), "fill_", "int64");
    CHECK_ERROR(bytes.index_put_({0}, 256), "uint8", "256");
    CHECK_ERROR(bytes.scatter(0, i, -1.0), "scatter", "-1");
    CHECK_ERROR(pad(bytes, 0, 1, 1, 300), "pad", "300");
    CHECK_ERROR(full_like(i, int64_t{1} << 31, {.dtype = DType::int32}), "int32", "2147483648");
    CHECK_ERROR(tensor_literals::tensor({1, 300}, mesh, {}, {.dtype = DType::uint8}), "300");
    bytes.index_put_({0}, 255.5).index_put_({1}, -2);
    CHECK_EQ(bytes.to_vector<int64_t>(), Numbers{255, 254, 2});
    CHECK_EQ(i.fill_(-0x1p63)[0].item<int64_t>(), std::numeric_limits<int64_t>::min());
  });
}

RANKS_TEST("the methods' longer forms mean what the functions do") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {2});
    DTensor x = arange(5, mesh, {Shard(0)});
    DTensor mask = x > 0;
    mask &= x < 4;
    mask |= x == 0;
    mask ^= x == 2;
    CHECK_EQ(x[mask].to_vector<int64_t>(), Numbers{0, 1, 3});
    CHECK_EQ(x.clamp(2, {}).to_vector<int64_t>(), Numbers{2, 2, 2, 3, 4});
    CHECK_EQ((x.max(4 - x) * x.min(4 - x)).to_vector<int64_t>(), Numbers{0, 3, 4, 3, 0});
    CHECK_EQ(x.topk(2, 0, {.largest = false}).values.to_vector<int64_t>(), Numbers{0, 1});
    CHECK_EQ(x.split(Numbers{4, 1})[1].item<int64_t>(), 4);
    x.index_put_({remainder(x, 2)}, 10, {.accumulate = true});
    CHECK_EQ(x.to_vector<int64_t>(), Numbers{30, 21, 2, 3, 4});
  });
}

RANKS_TEST("a write with two slices copies only the narrower one") {
  on_ranks({2}, [](World& world) {
    DTensor x = zeros({500, 500}, DeviceMesh(world, {2}), {Shard(0)});
    const int64_t held = memory_stats().bytes_in_use;
    reset_peak_memory();
    x.index_put_({Slice(1, None), 4}, 1);
    CHECK_LT(memory_stats().peak_bytes - held, 20'000);
    CHECK_EQ(x.sum().item<double>(), 499);
  });
}

RANKS_TEST("infinities that an op makes for itself do not show") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {2});
    const DTensor source =
        full({1}, -std::numeric_limits<double>::infinity(), mesh).requires_grad();
    backward(scatter_reduce(ones({1}, mesh), 0, arange(1, mesh), source, ReduceOp::max,
                            {.include_self = false}));
    CHECK_EQ(source.grad().item<double>(), 1);

    const CheckMode checks({.finite = true});
    const DTensor x = ones({4}, mesh, {Shard(0)}).requires_grad();
    backward(sum(logcumsumexp(x, 0)));
    CHECK_EQ(x.grad().sum().item<double>(), doctest::Approx(4));
  });
}

TEST_CASE("bad indices are refused with their values") {
  simulate(1, [](World& world) {
    const DeviceMesh mesh(world, {1});
    DTensor x = placed(iota({4, 3}), mesh, {Shard(0)});
    const DTensor i = arange(4, mesh);
    CHECK_ERROR(x[4], "index", "4", "[4, 3]");
    CHECK_ERROR((x[{0, 0, 0}]), "3 dims", "[4, 3]");
    CHECK_ERROR((x[{Ellipsis, "..."}]), "2 ellipses");
    CHECK_ERROR(x[":"], "Slice");
    CHECK_ERROR(x[Slice(None, None, -1)], "-1", "flip");
    CHECK_ERROR(x[DTensor()], "undefined", "Slice()");
    CHECK_ERROR(x[x], "float32", "int64");
    CHECK_ERROR(x[i - 7], "index", "-7");
    CHECK_ERROR((x[{i * 0, i}]), "index", "3", "below 3");
    CHECK_ERROR((x[{i, i[Slice(2)] * 0}]), "[4]", "[2]");
    CHECK_ERROR((x[{Slice(), i > 0}]), "mask", "[4]", "dim 1");
    CHECK_ERROR(x.index_put_({i > 0}, x), "index_put_", "[4, 3]", "[3, 3]");
    CHECK_ERROR(x.index_put_({i + 1}, 7), "index_put_", "4");
    CHECK_ERROR(x.masked_fill_(i > 0, 1), "masked_fill_", "[4]");
    CHECK(identical(x.local(), iota({4, 3})));
    CHECK_ERROR(masked_select(x, x), "masked_select", "bool", "float32");
    CHECK_ERROR(masked_scatter(x, x > 1, x[0]), "10", "3");
    CHECK_ERROR(searchsorted(x, i), "[4, 3]", "[4]");
    CHECK_ERROR(repeat(x, {2}), "[2]", "[4, 3]");
    CHECK_ERROR(diag(x[None]), "[1, 4, 3]", "diagonal");
    CHECK_ERROR(x[None].t(), "[1, 4, 3]", "transpose");
    x.requires_grad();
    CHECK_ERROR(x.index_put_({0}, 1), "index_put_", "NoGrad");
  });
}

}  // namespace
}  // namespace tessera::testing
