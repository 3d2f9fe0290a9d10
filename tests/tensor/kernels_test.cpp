// The CPU kernels against naive loops, at sizes that cross their blocks and wake a second thread.

#include "tessera/tensor/detail/kernels.h"

#include <cmath>
#include <cstring>
#include <filesystem>
#include <limits>
#include <set>
#include <thread>

#include "tessera/base/rank_context.h"
#include "tessera/tensor/cpu/copy_bytes.h"
#include "tessera/tensor/cpu/matrix.h"
#include "tessera/tensor/cpu/streaming.h"
#include "tessera/tensor/detail/fused_kernels.h"
#include "tessera/tensor/detail/local_ops.h"
#include "tessera/tensor/memory.h"

#include "tests/support/dice.h"
#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

using namespace detail;
using enum DType;
using Values = std::vector<double>;

struct TwoThreads {
  TwoThreads() { context.threads = 2; }
  RankContext context;
  RankContext::Scope scope{context};
  Dice dice{1};

  /// Small integers, on which sums and products are exact in any order.
  Tensor integers(const Shape& shape, DType dtype) {
    Values values(numel(shape));
    for (double& value : values) value = dice.below(7) - 3;
    return Tensor::from(values, shape).to(dtype);
  }

  /// Dense, transposed, with padded rows, with gaps, with repeated rows or with rows in reverse.
  static constexpr int kStrideCases = 6;
  Tensor strided(int kind, int64_t batch, int64_t rows, int64_t columns, DType dtype) {
    if (kind == 1) return integers({batch, columns, rows}, dtype).transpose(1, 2);
    if (kind == 2) return integers({batch, rows, columns + 3}, dtype).narrow(2, 1, columns);
    if (kind == 3) return integers({batch, rows, 2 * columns}, dtype).narrow(2, 0, columns, 2);
    if (kind == 4) return integers({1, 1, columns}, dtype).expand({batch, rows, columns});
    const Tensor dense = integers({batch, rows, columns}, dtype);
    return kind == 5 ? dense.narrow(1, rows - 1, rows, -1) : dense;
  }
};

Tensor naive_product(const Tensor& a, const Tensor& b) {
  const Values left = a.to_vector<double>();
  const Values right = b.to_vector<double>();
  const int64_t m = a.size(1);
  const int64_t k = a.size(2);
  const int64_t n = b.size(2);
  Values out(a.size(0) * m * n);
  for (int64_t row = 0; row < a.size(0) * m; ++row) {
    const double* from = right.data() + row / m * k * n;
    double* to = out.data() + row * n;
    for (int64_t l = 0; l < k; ++l) {
      const double factor = left[row * k + l];
      for (int64_t j = 0; j < n; ++j) to[j] += factor * from[l * n + j];
    }
  }
  return Tensor::from(out, {a.size(0), m, n}).to(a.dtype());
}

TEST_CASE_FIXTURE(TwoThreads, "gemm is right for all strides, below and above the large kernel") {
  const Shape sizes[] = {{1, 1, 1, 1},    {3, 2, 5, 3},      {1, 1, 300, 450},
                         {1, 40, 9, 1},   {2, 7, 1, 9},      {1, 31, 32, 32},
                         {2, 32, 32, 33}, {1, 110, 99, 101}, {40, 30, 31, 30}};
  for (const Shape& size : sizes) {
    const bool is_large = numel(size) > 100000;
    for (int kinds = 0; kinds < kStrideCases * kStrideCases; kinds += is_large ? 7 : 1) {
      const DType dtype = is_large ? float32 : dice.pick<DType>({float64, int64, bfloat16});
      for (const DType tried : is_large ? std::vector{dtype} : std::vector{float32, dtype}) {
        INFO(to_string(size), " ", to_string(tried), " strides ", kinds);
        const Tensor a = strided(kinds / kStrideCases, size[0], size[1], size[2], tried);
        const Tensor b = strided(kinds % kStrideCases, size[0], size[2], size[3], tried);
        CHECK_EQ(distance(local::batched_matmul(a, b), naive_product(a, b)), 0);
      }
    }
  }
}

TEST_CASE_FIXTURE(TwoThreads, "both large kernels are right across their slabs and at every edge") {
  std::vector<Shape> sizes = {{128, 390, 128}, {1063, 9, 47}, {99, 5, 1152}};
  for (int trial = 0; trial < 24; ++trial)
    sizes.push_back({1 + dice.below(20), 1 + dice.below(30), 1 + dice.below(140)});
  for (const Shape& size : sizes) {
    for (const int kinds : {0, 1, 2, 3}) {
      INFO(to_string(size), " strides ", kinds);
      const Tensor a = strided(kinds / 2, 1, size[0], size[1], float32);
      const Tensor b = strided(kinds % 2, 1, size[1], size[2], float32);
      const Tensor wanted = naive_product(a, b);
      const Tensor twice = local::map(MapOp::add, float32, {&wanted, &wanted});
      const auto matrix = [](const Tensor& x, bool transposed) {
        return cpu::Matrix<float>{x.data<float>(), x.size(transposed ? 1 : 2), transposed};
      };
      // Whichever this processor prefers, both run.
      for (const bool with_onednn : {false, true}) {
        Tensor total = Tensor::full(wanted.shape(), NAN);
        cpu::Product<float> product{size[0],
                                    size[2],
                                    size[1],
                                    matrix(a, kinds / 2 == 1),
                                    matrix(b, kinds % 2 == 1),
                                    total.mutable_data<float>(),
                                    size[2]};
        for (const bool adds : {false, true}) {
          product.accumulate = adds;
          if (!with_onednn || !cpu::multiply_with_onednn(product, 2)) cpu::multiply_packed(product);
          CHECK_EQ(distance(total, adds ? twice : wanted), 0);
        }
      }
    }
  }
}

// With AVX-512, oneDNN has a kernel even where gemm would not choose it.
TEST_CASE_FIXTURE(TwoThreads, "oneDNN multiplies bfloat16 exactly, or leaves the result alone") {
  int multiplied = 0;
  for (int trial = 0; trial < 24; ++trial) {
    const int64_t m = 2 + dice.below(110);
    const int64_t k = 2 + dice.below(70);
    const int64_t n = 2 + dice.below(70);
    INFO(m, " x ", k, " x ", n, ", trial ", trial);
    const Tensor a = strided(trial % 3, 1, m, k, bfloat16);
    const Tensor b = strided(trial / 3 % 3, 1, k, n, bfloat16);
    const auto matrix = [](const Tensor& x) {
      return cpu::Matrix<cpu::BFloat16>{reinterpret_cast<const cpu::BFloat16*>(x.bytes()),
                                        std::max(x.strides()[1], x.strides()[2]),
                                        x.strides()[1] == 1};
    };
    const bool adds = trial % 2 == 1;
    const Tensor before = Tensor::ones({1, m, n});
    Tensor total = before.clone();
    const bool ran = cpu::multiply_with_onednn(
        {m, n, k, matrix(a), matrix(b), total.mutable_data<float>(), n, 1, adds}, 2);
    const Tensor product = naive_product(a.to(float32), b);
    CHECK_EQ(distance(total, ran ? local::map(MapOp::add, product, adds ? 1 : 0) : before), 0);
    multiplied += ran ? 1 : 0;
  }
  CAPTURE(multiplied);
  CHECK((multiplied > 0 || !cpu::has_bfloat16_instructions()));
}

TEST_CASE_FIXTURE(TwoThreads, "gemm adds to its result and reads half types, at every edge") {
  for (int trial = 0; trial < 120; ++trial) {
    const int64_t m = dice.pick<int>({1, 2, 4, 5, 7, 8, 13, 97});
    const int64_t n = 1 + dice.below(m > 13 ? 20 : 140);
    const int64_t k = 1 + dice.below(trial % 8 == 0 ? 800 : 40);
    const DType dtype = dice.pick<DType>({float32, bfloat16, float16});
    const Tensor a = strided(dice.below(3), 1, m, k, float32);
    const Tensor b = strided(dice.below(3), 1, k, n, dtype);
    INFO(m, " x ", k, " x ", n, " ", to_string(dtype));
    const Tensor wanted = naive_product(a, b);
    Tensor total = local::batched_matmul(a, b);
    CHECK_EQ(distance(total, wanted), 0);
    local::add_batched_matmul(total, a, b);
    CHECK_EQ(distance(total, local::map(MapOp::add, float32, {&wanted, &wanted})), 0);
  }
}

TEST_CASE_FIXTURE(TwoThreads, "gemm widens half types a block at a time") {
  for (const Shape& sizes : {Shape{1, 1100, 30, 20},
                             {2, 100, 2100, 9},
                             {1, 98, 17, 1030},
                             {21, 330, 5, 330},
                             {1, 100, 8000, 100}}) {
    CAPTURE(sizes);
    for (const DType left : {bfloat16, float32}) {
      const Tensor a = strided(dice.below(3), sizes[0], sizes[1], sizes[2], left);
      const Tensor b = strided(dice.below(3), sizes[0], sizes[2], sizes[3], bfloat16);
      const Tensor exact = local::batched_matmul(a.to(float32), b.to(float32));
      reset_peak_memory();
      const int64_t before = memory_stats().bytes_in_use;
      Tensor total = local::batched_matmul(a, b);
      if (sizes[2] == 8000) CHECK_LT(memory_stats().peak_bytes - before, b.numel() * 2);
      CHECK_EQ(distance(total, exact.to(left)), 0);
      const Tensor twice = local::map(MapOp::add, float32, {&total, &exact}).to(left);
      local::add_batched_matmul(total, a, b);
      CHECK_EQ(distance(total, twice), 0);
    }
  }
}

TEST_CASE("gemm reads subnormal, infinite and NaN halves, in whole vectors and after them") {
  for (const double value : {0x1p-24, -0x1p-15, 65504.0, -double(INFINITY), double(NAN)}) {
    for (const DType dtype : {float16, bfloat16}) {
      const Tensor b = Tensor::full({1, 1, 19}, value, dtype);
      CHECK_EQ(distance(local::batched_matmul(Tensor::full({1, 1, 1}, 1), b), b.to(float32)), 0);
    }
  }
}

TEST_CASE("a large op starts a second thread, and small ones start none") {
  const auto threads = [] {
    const std::filesystem::directory_iterator tasks("/proc/self/task");
    return std::set<std::filesystem::path>(begin(tasks), end(tasks));
  };
  // On a thread of its own, which has no pool yet.
  std::thread([&] {
    TwoThreads rank;
    const auto before = threads();
    const auto new_threads_after_ops = [&](int64_t side) {
      const Tensor x = rank.integers({1, side, side}, float32);
      local::reduce(ReduceOp::sum, local::map(MapOp::exp, float32, {&x}), {2}, float32);
      local::batched_matmul(x, x);
      return std::ranges::count_if(threads(), [&](const auto& id) { return !before.contains(id); });
    };
    CHECK_EQ(new_threads_after_ops(64), 0);
    CHECK_EQ(new_threads_after_ops(400), 1);
  }).join();
}

TEST_CASE_FIXTURE(TwoThreads, "map broadcasts operands of any strides and dtypes") {
  for (int kind = 0; kind < kStrideCases; ++kind) {
    for (const Shape& shape : {Shape{2, 3, 5}, Shape{2, 61, 1100}}) {
      const Tensor a = strided(kind, shape[0], shape[1], shape[2], kind % 2 ? int32 : float32);
      const Tensor b = integers(kind == 0 ? shape : Shape{shape[1], 1}, kind ? float16 : float32);
      Values wanted = a.to_vector<double>();
      const Values right = b.to_vector<double>();
      for (size_t i = 0; i < wanted.size(); ++i) {
        wanted[i] -= right[kind == 0 ? i : i / shape[2] % shape[1]];
      }
      CHECK_EQ(distance(local::map(MapOp::sub, float32, {&a, &b}), Tensor::from(wanted, shape)), 0);
    }
  }
}

TEST_CASE_FIXTURE(TwoThreads, "reduce sums over any dims") {
  for (const Shape& shape : {Shape{3, 130, 350}, Shape{2, 2, 5001}}) {
    const Tensor x = strided(1, shape[0], shape[1], shape[2], float32);
    const Values values = x.to_vector<double>();
    for (const Dims& dims : {Dims{0}, Dims{1}, Dims{2}, Dims{0, 2}, Dims{0, 1, 2}}) {
      Shape kept = shape;
      for (const int dim : dims) kept[dim] = 1;
      Values wanted(numel(kept));
      const int64_t to[] = {kept[0], kept[1], kept[2]};
      const int64_t from[] = {shape[0], shape[1], shape[2]};
      for (int64_t i = 0; i < std::ssize(values); ++i) {
        const int64_t row = i / from[2];
        wanted[(row / from[1] % to[0] * to[1] + row % to[1]) * to[2] + i % to[2]] += values[i];
      }
      CHECK_EQ(distance(local::reduce(ReduceOp::sum, x, dims, float32), Tensor::from(wanted, kept)),
               0);
    }
  }
}

TEST_CASE("copies move just their bytes, wherever in a page the two ends lie") {
  constexpr int64_t kPage = 4096;
  constexpr int64_t kRoom = 4 * kPage;
  Tensor memory = Tensor::empty({2 * kRoom}, uint8);
  std::byte* bytes = memory.mutable_bytes();
  const auto pattern = [](int64_t i) { return static_cast<std::byte>(i % 251); };
  const auto copies = [&](int64_t from, int64_t to, int64_t count, bool streams) {
    for (int64_t i = 0; i < 2 * kRoom; ++i) bytes[i] = pattern(i);
    streams ? cpu::pack_past_caches(Region(memory), from, count, bytes + to)
            : cpu::copy_bytes(bytes + to, bytes + from, count);
    for (int64_t i = 0; i < 2 * kRoom; ++i) {
      if (bytes[i] != pattern(i >= to && i < to + count ? i - to + from : i)) return false;
    }
    return true;
  };
  for (const int64_t from : {0, 1, 60}) {
    for (const int64_t lead : {-4, 0, 1, 12, 63, 64}) {
      for (const int64_t count : {0, 1, 127, 128, 191, 320, 1024, 1087, 9001}) {
        INFO(from, " ", lead, " ", count);
        CHECK(copies(from, kRoom + from + lead, count, false));
        CHECK(copies(from, kRoom + from + lead, count, true));
      }
    }
  }
}

TEST_CASE("streamed rows are whole at their seams, of whatever widths") {
  for (const int64_t width : {1024, 1025, 1087, 2051}) {
    Tensor source = Tensor::empty({cpu::kStreamedBytes / width, width + 70}, uint8);
    auto* values = source.mutable_data<uint8_t>();
    std::generate_n(values, source.numel(), [i = 0]() mutable { return i++ % 251 + 1; });
    // Two runs that are streamed around one that is too short for it, where the row has room.
    const Runs columns =
        width > 2048 ? Runs{{1, 1025}, {1030, 1033}, {1040, 1040 + 1024}} : Runs{{3, 3 + width}};
    const Selection selection = {Runs{{0, source.size(0)}}, columns};
    const Region region(source, selection);
    Tensor packed = Tensor::empty({region.numel()}, uint8);
    cpu::pack_past_caches(region, 0, region.numel(), packed.mutable_bytes());
    Tensor unpacked = Tensor::zeros(source.shape(), uint8);
    cpu_kernels().unpack(packed.bytes(), Region(unpacked, selection), 0, region.numel());

    std::vector<uint8_t> dense;
    std::vector<uint8_t> spread(source.numel());
    for (int64_t row = 0; row < source.numel(); row += source.size(1)) {
      for (const Run run : columns) {
        dense.insert(dense.end(), values + row + run.begin, values + row + run.end);
        std::copy_n(values + row + run.begin, run.size(), &spread[row + run.begin]);
      }
    }
    CHECK(std::memcmp(packed.bytes(), dense.data(), dense.size()) == 0);
    CHECK(std::memcmp(unpacked.bytes(), spread.data(), spread.size()) == 0);
  }
}

TEST_CASE("long float32 sums do not drift") {
  const Tensor x = Tensor::full({1 << 20, 2}, 0.1);
  CHECK_LT(distance(local::reduce(ReduceOp::sum, x, {0}, float32), Tensor::full({1, 2}, 104857.6)),
           1);
  CHECK_LT(std::abs(local::reduce(ReduceOp::sum, x, {0, 1}, float32).item<double>() - 209715.2), 1);
}

TEST_CASE("max and min keep a NaN wherever it stands") {
  for (int at = 0; at < 70; ++at) {
    Tensor x = iota({70});
    x.mutable_data<float>()[at] = std::numeric_limits<float>::quiet_NaN();
    for (const ReduceOp op : {ReduceOp::max, ReduceOp::min}) {
      CHECK(std::isnan(local::reduce(op, x, {0}, float32).item<float>()));
    }
  }
}

TEST_CASE("int64 arithmetic wraps") {
  const Tensor most = Tensor::full({1, 1, 1}, std::numeric_limits<int64_t>::max(), int64);
  CHECK_EQ(local::map(MapOp::add, int64, {&most, &most}).item<int64_t>(), -2);
  CHECK_EQ(local::batched_matmul(most, most).item<int64_t>(), 1);
}

TEST_CASE("vector exp, tanh, erf and sigmoid are within 1e-6 of the true value, relatively") {
  Values points = {0};
  for (int i = 0; i < 3700; ++i) {
    const double size = 1e-14 * std::pow(1.01, i);
    if (size < 87) points.insert(points.end(), {size, -size});
  }
  const Tensor x = Tensor::from(points).to(float32);
  points = x.to_vector<double>();
  const std::pair<MapOp, double (*)(double)> functions[] = {
      {MapOp::exp, std::exp},
      {MapOp::tanh, std::tanh},
      {MapOp::erf, std::erf},
      {MapOp::sigmoid, [](double v) { return 1 / (1 + std::exp(-v)); }}};
  for (const auto& [op, exact] : functions) {
    const Values found = local::map(op, float32, {&x}).to_vector<double>();
    double worst = 0;
    for (size_t i = 0; i < points.size(); ++i) {
      const double wanted = exact(points[i]);
      if (found[i] != wanted) worst = std::max(worst, std::abs(found[i] / wanted - 1));
    }
    CHECK_LT(worst, 1e-6);
  }
}

TEST_CASE_FIXTURE(TwoThreads, "the fused norms follow their formula, also far from zero") {
  constexpr int64_t kRows = 140;
  constexpr int64_t kWidth = 1001;
  const Tensor weight = integers({kWidth}, float32);
  const Tensor bias = integers({kWidth}, float32);
  const Values scales = weight.to_vector<double>();
  const Values shifts = bias.to_vector<double>();
  for (const bool centered : {false, true}) {
    Values values = integers({kRows, kWidth}, float32).to_vector<double>();
    for (double& value : values) value += 1000;
    const Tensor out = Tensor::empty({kRows, kWidth});
    cpu_kernels().fused().norm(
        {Tensor::from(values, out.shape()).to(float32), weight, 0.1, centered}, bias, out);
    for (double* row = values.data(); row < values.data() + values.size(); row += kWidth) {
      double mean = 0;
      double variance = 0;
      for (int64_t i = 0; centered && i < kWidth; ++i) mean += row[i] / kWidth;
      for (int64_t i = 0; i < kWidth; ++i) variance += (row[i] - mean) * (row[i] - mean) / kWidth;
      for (int64_t i = 0; i < kWidth; ++i) {
        row[i] = (row[i] - mean) / std::sqrt(variance + 0.1) * scales[i] + shifts[i];
      }
    }
    CHECK_LT(distance(out, Tensor::from(values, out.shape())), 1e-4);
  }
}

}  // namespace
}  // namespace tessera::testing
