// Sums of very many terms. Equal terms are the hard case, since their roundings do not cancel.

#include <cmath>

#include "tessera/autograd/backward.h"
#include "tessera/context_parallel/attention.h"
#include "tessera/ops/ops.h"
#include "tessera/tensor/detail/local_ops.h"

#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

using namespace detail;
using enum DType;

constexpr double kMostError = 2e-5;

double relative_error(const Tensor& x, double wanted) {
  return distance(x.to(float64), Tensor::full(x.shape(), wanted, float64)) / std::abs(wanted);
}

Tensor matrix(int64_t rows, int64_t columns, bool transposed, DType dtype) {
  return transposed ? Tensor::full({1, columns, rows}, 1.1, dtype).transpose(1, 2)
                    : Tensor::full({1, rows, columns}, 1.1, dtype);
}

TEST_CASE("a product over a long dim is accurate in every kernel") {
  // Dot products, a matrix and a vector, few rows, tiles, and the kernels for large matrices.
  const Shape sizes[] = {{1, 1, 10'000'000}, {6, 1, 1'000'003}, {1, 6, 1'000'003},
                         {3, 5, 1'000'003},  {7, 3, 2'000'003}, {97, 33, 140'001}};
  for (const Shape& size : sizes) {
    for (const DType dtype : {float32, bfloat16, float16}) {
      for (const int transposed : {0, 1, 2, 3}) {
        if (dtype != float32 && (size[0] > 7 || transposed % 2 == 1)) continue;
        INFO(to_string(size), " ", to_string(dtype), " ", transposed);
        const Tensor a = matrix(size[0], size[2], transposed % 2 == 1, float32);
        const Tensor b = matrix(size[2], size[1], transposed / 2 == 1, dtype);
        const double term = double{1.1F} * Tensor::full({}, 1.1, dtype).item<double>();
        CHECK_LE(relative_error(local::batched_matmul(a, b), term * size[2]), kMostError);
      }
    }
  }
  const Tensor row = matrix(1, 4'000'000, false, float64);
  CHECK_LE(relative_error(local::batched_matmul(row, row.transpose(1, 2)), 1.21 * 4e6), 1e-12);
}

TEST_CASE("the halves of a long product cover each term once, and add to a total") {
  constexpr int64_t kLength = 140'001;
  for (const int64_t rows : {2, 5}) {
    // Row i of a is i + 1 where the index is i modulo 7, and b[l, j] is l % 5 + j.
    std::vector<float> a(rows * kLength);
    std::vector<float> b(kLength * 3);
    std::vector<float> wanted(rows * 3, 10);
    for (int64_t l = 0; l < kLength; ++l) {
      if (l % 7 < rows) a[l % 7 * kLength + l] = l % 7 + 1;
      for (int64_t j = 0; j < 3; ++j) {
        b[l * 3 + j] = l % 5 + j;
        if (l % 7 < rows) wanted[l % 7 * 3 + j] += (l % 7 + 1) * (l % 5 + j);
      }
    }
    Tensor total = Tensor::full({1, rows, 3}, 10);
    local::add_batched_matmul(total, Tensor::from(a, {1, rows, kLength}),
                              Tensor::from(b, {1, kLength, 3}));
    CHECK_EQ(total.to_vector<float>(), wanted);
  }
}

TEST_CASE("sums, scatters, norms and softmax over a long dim are accurate") {
  on_ranks({1, 2}, [](World& world) {
    constexpr int64_t kLength = 4'000'000;
    const DeviceMesh mesh(world, {-1});
    const auto error = [](const DTensor& x, double wanted) {
      return relative_error(x.full_tensor().local(), wanted);
    };
    const DTensor line = full({kLength}, 1.1, mesh, {Shard(0)});
    const DTensor rows = full({kLength, 2}, 1.1, mesh, {Shard(0)});
    const DTensor first = zeros({kLength}, mesh, {Shard(0)}, {.dtype = int64});
    CHECK_LE(error(matmul(line, line), 1.21 * kLength), kMostError);
    CHECK_LE(error(sum(rows, 0), 1.1 * kLength), kMostError);
    CHECK_LE(error(select(cumsum(line, 0), 0, -1), 1.1 * kLength), kMostError);
    CHECK_LE(error(bincount(first, {.weights = line}), 1.1 * kLength), kMostError);
    CHECK_LE(error(scatter_add(zeros({1}, mesh), 0, first, line), 1.1 * kLength), kMostError);
    CHECK_LE(error(index_add(zeros({1, 2}, mesh), 0, first, rows), 1.1 * kLength), kMostError);

    const DTensor wide = full({kLength}, 1.1, mesh).requires_grad();
    CHECK_LE(error(rms_norm(wide, {}, {.eps = 0}), 1), kMostError);
    CHECK_LE(error(softmax(wide, 0), 1.0 / kLength), kMostError);
    // A shift of all logits changes nothing, so both gradients are zero.
    backward(sum(log_softmax(wide, 0) * 1.1) + sum(softmax(wide, 0) * (1.1 * kLength)));
    CHECK_LE(amax(abs(wide.grad())).item<double>(), kMostError);

    const DTensor weight = ones({2}, mesh).requires_grad();
    const DTensor bias = zeros({2}, mesh).requires_grad();
    backward(sum((rms_norm(rows, weight, {.eps = 0}) + bias) * 1.1));
    CHECK_LE(error(weight.grad(), 1.1 * kLength), kMostError);
    CHECK_LE(error(bias.grad(), 1.1 * kLength), kMostError);
  });
}

TEST_CASE("attention over very many keys is accurate") {
  on_ranks({1}, [](World& world) {
    constexpr int64_t kKeys = 2'000'000;
    const DeviceMesh mesh(world, {1});
    // The second half of the keys has three times the weight, so earlier sums are rescaled.
    const DTensor late = to(reshape(arange(kKeys, mesh), {1, 1, kKeys, 1}) >= kKeys / 2, float32);
    for (const int64_t queries : {1, 7}) {
      const DTensor q = full({1, 1, queries, 1}, std::log(3.0), mesh).requires_grad();
      const DTensor out = attention(q, late, 1.1 + 4 * late);
      backward(sum(out));
      CHECK_LE(relative_error(out.local(), 1.1 + 4 * 0.75), kMostError);
      CHECK_LE(relative_error(q.grad().local(), 4 * 0.75 * 0.25), kMostError);
    }
  });
}

TEST_CASE("a scatter keeps crowded elements apart from each other and from the rest") {
  // Positions 0 to 2 get hundreds of terms each, and position 3 gets one.
  std::vector<int64_t> positions(2000);
  std::vector<float> wanted(4 * 2, 1);
  for (int64_t j = 0; j < 2000; ++j) {
    positions[j] = j == 1999 ? 3 : j % 4 - 1;
    for (int64_t i = 0; positions[j] >= 0 && i < 2; ++i) wanted[positions[j] * 2 + i] += j * 2 + i;
  }
  const Tensor shared = Tensor::from(positions, {2000, 1});
  for (const Tensor& at : {shared, shared.expand({2000, 2}).clone()}) {
    Tensor target = Tensor::ones({4, 2});
    local::scatter(target, 0, at, iota({2000, 2}), ReduceOp::sum);
    CHECK_EQ(target.to_vector<float>(), wanted);
  }
}

}  // namespace
}  // namespace tessera::testing
