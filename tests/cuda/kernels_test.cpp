// Each primitive against the CPU's, at sizes on both sides of a warp, a block and a part.

#include <climits>
#include <cmath>

#include "tessera/tensor/cuda/divisor.h"
#include "tessera/tensor/detail/region.h"

#include "tests/cuda/support.h"
#include "tests/support/dice.h"

namespace tessera::testing {
namespace {

using namespace detail;

Tensor odd_values() {
  return Tensor::from<double>({0.0, -0.0, 1, -1, 0.5, -2.5, 3, 255.9, 256, -129, 65520, 3e9, -1e30,
                               1e300, 1e-42, NAN, INFINITY, -INFINITY});
}

TEST_CASE("a divisor's product and shift give the quotient of any int") {
  Dice dice(0);
  for (int bits = 0; bits < 31; ++bits) {
    const int64_t power = int64_t{1} << bits;
    for (const int64_t divisor : {power, power + dice.below(power), 2 * power - 1}) {
      const int64_t last_multiple = INT_MAX / divisor * divisor;
      for (const int64_t number :
           {int64_t{0}, divisor - 1, divisor, last_multiple - 1, last_multiple, int64_t{INT_MAX}}) {
        CHECK_EQ(detail::cuda::Divisor(divisor).quotient(static_cast<int>(number)),
                 number / divisor);
      }
    }
  }
}

TEST_CASE("the GPU converts between all dtypes as the CPU does") {
  for (const DType from : kAllDTypes) {
    for (const DType to : kAllDTypes) {
      INFO(to_string(from), " to ", to_string(to));
      CHECK_EQ(gpu_deviation([&](Device on) { return odd_values().to(from).to(on).to(to); }), 0);
      CHECK(gpu_gives_same_bits([&](Device on) {
        return noise({5, 7}, from).to(on).transpose(0, 1).to(to);
      }));
    }
    for (const Scalar value :
         {Scalar(0), Scalar(-0.0), Scalar(true), Scalar(-2.75), Scalar((int64_t{1} << 60) + 1)}) {
      CHECK(gpu_gives_same_bits([&](Device on) { return Tensor::full({300}, value, from, on); }));
    }
  }
}

TEST_CASE("the GPU computes every elementwise op as the CPU does") {
  for (int number = 0; number < static_cast<int>(MapOp::count); ++number) {
    const auto op = static_cast<MapOp>(number);
    for (const DType dtype :
         {DType::int32, DType::bfloat16, DType::float16, DType::float32, DType::float64}) {
      if (needs_floats(op) && !is_floating(dtype)) continue;
      INFO("op ", number, " on ", to_string(dtype));
      CHECK_LE(gpu_deviation([&](Device on) {
                 const Tensor a = noise({3, 8}, dtype, 1).to(on);
                 const Tensor b = noise({3, 1}, dtype, 2).to(on);
                 const Tensor c = noise({8}, dtype, 3).to(on);
                 return local::map(op, dtype, {&a, &b, &c});
               }),
               tolerance(dtype));
    }
  }
}

TEST_CASE("the GPU maps and copies views of any strides, offsets and number of dims") {
  for (int seed = 0; seed < seed_count(150); ++seed) {
    INFO("seed ", seed);
    const auto view = [seed](Device on, uint64_t values) {
      Dice dice(seed);
      Shape shape;
      const int dims = seed % 10 == 0 ? 9 : dice.below(4);
      while (shape.size() < dims)
        shape.push_back(dims == 9 ? 2 : dice.pick<int64_t>({1, 3, 8, 12, 16, 17, 24}));
      Tensor x =
          noise(shape,
                dice.pick<DType>({DType::float32, DType::bfloat16, DType::uint8, DType::float64}),
                values)
              .to(on);
      for (int dim = 0; dim < dims && dims < 9; ++dim) {
        const int64_t start = dice.one_in(2) ? 0 : dice.below(shape[dim]);
        x = dice.one_in(5) ? x.narrow(dim, start, start + 1, -1)
                           : x.narrow(dim, start, shape[dim] - start);
      }
      const Dims order = dice.permutation(dims);
      return dims == 9 || dice.one_in(3) ? x.permute(order) : x;
    };
    CHECK(gpu_gives_same_bits([&](Device on) { return view(on, 1).clone(); }));
    CHECK(gpu_gives_same_bits([&](Device on) { return view(on, 1).to(DType::float16); }));
    CHECK(gpu_gives_same_bits([&](Device on) {
      const Tensor a = view(on, 1);
      const Tensor b = view(on, 2).contiguous();
      return local::map(MapOp::sub, a.dtype(), {&a, &b});
    }));
  }
}

TEST_CASE("the GPU selects and writes any runs") {
  for (int seed = 0; seed < seed_count(100); ++seed) {
    INFO("seed ", seed);
    Dice dice(seed);
    const DType dtype = kAllDTypes[seed % 8];
    const Shape shape = {dice.pick<int64_t>({1, 5}), dice.pick<int64_t>({2, 16}),
                         dice.pick<int64_t>({7, 64, 400})};
    Selection selection;
    for (const int64_t extent : shape) {
      const int64_t unit = dice.divisor(extent);
      Runs& runs = selection.emplace_back();
      for (int64_t at = 0; at < extent; at += unit) {
        if (at == 0 || dice.one_in(2)) runs.append({at, at + unit});
      }
    }
    CHECK(gpu_gives_same_bits(
        [&](Device on) { return noise(shape, dtype).to(on).select(selection).contiguous(); }));
    CHECK(gpu_gives_same_bits([&](Device on) {
      Tensor x = noise(shape, dtype).to(on);
      x.write(selection, noise(shape, dtype, 1).to(on).select(selection));
      return x;
    }));
  }
}

const Shape kLineShapes[] = {{1, 1, 1},    {3, 0, 2},     {300, 3, 1}, {2, 37, 5},
                             {3, 1025, 1}, {1, 40001, 1}, {2, 700, 33}};

TEST_CASE("the GPU reduces and scans lines of any length") {
  for (const Shape& shape : kLineShapes) {
    for (const DType dtype : kComputeTypes) {
      INFO(to_string(shape), " of ", to_string(dtype));
      const Tensor x = noise(shape, dtype);
      for (const ReduceOp op : {ReduceOp::sum, ReduceOp::max, ReduceOp::min, ReduceOp::prod}) {
        if (op == ReduceOp::prod && shape[1] > 40) continue;
        CHECK_LE(gpu_deviation([&](Device on) { return local::reduce(op, x.to(on), {1}, dtype); }),
                 10 * tolerance(dtype));
      }
      for (const MapOp step :
           {MapOp::add, MapOp::mul, MapOp::maximum, MapOp::minimum, MapOp::logaddexp}) {
        if ((step == MapOp::mul && shape[1] > 40) || (needs_floats(step) && !is_floating(dtype)))
          continue;
        // One long line shows that a step passes from part to part.
        if (step != MapOp::add && x.numel() > 5000 &&
            (step != MapOp::logaddexp || dtype != DType::float32))
          continue;
        CHECK_LE(gpu_deviation([&](Device on) { return local::scan(x.to(on), 1, dtype, step); }),
                 100 * tolerance(dtype));
      }
    }
  }
  const Tensor with_nan = odd_values().to(Device::cuda);
  CHECK(std::isnan(local::reduce(ReduceOp::max, with_nan, {0}, DType::float64).item<double>()));
}

TEST_CASE("the GPU sorts stably, with NaN the greatest") {
  for (const bool descending : {false, true}) {
    CHECK(gpu_gives_same_bits(
        [&](Device on) { return local::sort(odd_values().to(on), 0, 18, descending); }));
    for (const int64_t width : {1, 16, 17, 100, 1031}) {
      for (const int64_t count : {int64_t{1}, std::min<int64_t>(width, 20), width}) {
        for (const DType dtype : kComputeTypes) {
          INFO(count, " of ", width, " ", to_string(dtype));
          CHECK(gpu_gives_same_bits([&](Device on) {
            return local::sort(noise({3, width}, dtype).to(on), 1, count, descending);
          }));
        }
      }
    }
  }
}

TEST_CASE("the GPU gathers, and scatters in the CPU's order") {
  Runs many;
  for (int64_t at = 1; at < 200; at += 3) many.append({at, at + 2});
  for (const Runs& held : {Runs(), Runs::range(3, 9), many}) {
    for (const Shape& shape : {Shape{1, 300, 1}, Shape{2, 300, 5}, Shape{2, 300, 1}}) {
      Dice dice(1);
      std::vector<int64_t> indices(numel(shape));
      for (int64_t& index : indices) index = dice.below(dice.one_in(2) ? 10 : 200);
      const auto positions = [&](Device on) {
        return local::locate("test", Tensor::from(indices, shape).to(on), held, 200);
      };
      CHECK(gpu_gives_same_bits(positions));
      for (const DType dtype : {DType::uint8, DType::bfloat16, DType::float32, DType::float64}) {
        const Tensor x = noise({2, held.size(), 5}, dtype);
        CHECK(gpu_gives_same_bits(
            [&](Device on) { return local::gather(x.to(on), 1, positions(on)); }));
        for (const std::optional<ReduceOp> op :
             {std::optional<ReduceOp>(), {ReduceOp::sum}, {ReduceOp::max}}) {
          CHECK(gpu_gives_same_bits([&](Device on) {
            Tensor target = x.to(on);
            local::scatter(target, 1, positions(on), noise({2, 300, 5}, dtype, 1).to(on), op);
            return target;
          }));
        }
      }
    }
  }
}

TEST_CASE("the GPU multiplies matrices of any strides") {
  using View = std::function<Tensor(const Shape&, DType, Device)>;
  const View views[] = {
      [](const Shape& s, DType dtype, Device on) { return noise(s, dtype).to(on); },
      [](const Shape& s, DType dtype, Device on) {
        return noise({s[0], s[2], s[1] + 1}, dtype).to(on).narrow(2, 1, s[1]).transpose(1, 2);
      },
      [](const Shape& s, DType dtype, Device on) {
        return noise({1, s[1], s[2]}, dtype).to(on).expand(s);
      },
      [](const Shape& s, DType dtype, Device on) {
        return noise({s[0], 1, 1}, dtype).to(on).expand(s).narrow(0, s[0] - 1, s[0], -1);
      }};
  for (const Shape& sizes : {Shape{1, 1, 1, 1}, Shape{1, 1, 9, 5}, Shape{3, 7, 1, 4},
                             Shape{2, 9, 16, 1}, Shape{2, 17, 8, 33}}) {
    for (const DType dtype :
         {DType::int32, DType::float16, DType::bfloat16, DType::float32, DType::float64}) {
      for (int i = 0; i < 16; ++i) {
        INFO(to_string(sizes), " of ", to_string(dtype), ", views ", i);
        CHECK_LE(gpu_deviation([&](Device on) {
                   const Tensor a = views[i / 4]({sizes[0], sizes[1], sizes[2]}, dtype, on);
                   const Tensor b = views[i % 4]({sizes[0], sizes[2], sizes[3]}, dtype, on);
                   Tensor product = local::batched_matmul(a, b);
                   if (dtype == DType::float32)
                     local::add_batched_matmul(product, a, b.to(DType::bfloat16));
                   return product;
                 }),
                 tolerance(dtype));
      }
    }
  }
}

TEST_CASE("the GPU multiplies batches that take cuBLAS several calls") {
  const auto deviation_of = [](const Shape& left, const Shape& right) {
    return gpu_deviation([&](Device on) {
      const Tensor b = noise(right, DType::float64, 1).to(on).expand({left[0], right[1], right[2]});
      return local::batched_matmul(noise(left, DType::float64).to(on), b);
    });
  };
  CHECK_LE(deviation_of({66000, 1, 2}, {66000, 2, 1}), tolerance(DType::float64));
  // A shared matrix of which two copies fit in a piece, and one that is not copied.
  CHECK_LE(deviation_of({3, 1, 900}, {1, 900, 900}), tolerance(DType::float64));
  CHECK_LE(deviation_of({2, 1, 1100}, {1, 1100, 1000}), tolerance(DType::float64));
}

TEST_CASE("the GPU draws the CPU's random numbers") {
  using Kind = Distribution::Kind;
  const Shape whole = {int64_t{1} << 33, 9, 101};
  const Selection held = {Runs{{0, 1}, {int64_t{1} << 32, (int64_t{1} << 32) + 2}},
                          Runs::range(2, 5), Runs{{1, 40}, {77, 101}}};
  const auto draw = [&](Distribution distribution, DType dtype) {
    return [=](Device on) {
      Tensor out = Tensor::empty(shape_of(held), dtype, on);
      kernels_of(on).random(distribution, {12345678901234, 3}, whole, held, out);
      return out;
    };
  };
  for (const DType dtype : kFloatDTypes) {
    CHECK(gpu_gives_same_bits(draw({Kind::uniform, -0.3, 1.7}, dtype)));
    CHECK_LE(gpu_deviation(draw({Kind::normal, 1, 2}, dtype)), tolerance(dtype));
  }
  CHECK(gpu_gives_same_bits(draw({Kind::integers, -5, int64_t{1} << 40}, DType::int64)));
  CHECK(gpu_gives_same_bits(draw({Kind::bernoulli, 0.3, 0}, DType::boolean)));
}

TEST_CASE("the GPU combines terms in order and rounds once") {
  for (const ReduceOp op : {ReduceOp::sum, ReduceOp::avg, ReduceOp::max}) {
    CHECK(gpu_gives_same_bits([&](Device on) {
      const Tensor terms = noise({5, 99}, DType::bfloat16).to(on);
      const auto row = [&](int64_t i) { return terms.narrow(0, i, 1).bytes(); };
      const std::byte* const rows[] = {row(3), row(0), row(4)};
      Tensor out = Tensor::empty({99}, DType::bfloat16, on);
      kernels_of(on).combine(op, DType::bfloat16, rows, 99, output_bytes(out));
      return out;
    }));
  }
}

}  // namespace
}  // namespace tessera::testing
