// Reductions of large operands, and sums of very many terms.

#include <cmath>

#include "tessera/tensor/detail/fused_kernels.h"

#include "tests/cuda/support.h"

namespace tessera::testing {
namespace {

using namespace detail;

TEST_CASE("the GPU reduces every dtype as it lies, and a strided operand in pieces") {
  for (const DType dtype : kAllDTypes) {
    INFO(to_string(dtype));
    const Tensor x = noise({3, 70, 5}, dtype);
    for (const DType result : {dtype, DType::boolean}) {
      CHECK(gpu_gives_same_bits([&](Device on) {
        return local::reduce(ReduceOp::max, x.to(on), {0, 2}, result);
      }));
    }
    CHECK_LE(gpu_deviation([&](Device on) {
               return local::reduce(ReduceOp::sum, x.to(on), {1}, compute_type(dtype));
             }),
             10 * tolerance(compute_type(dtype)));
  }
  for (const DType dtype : {DType::boolean, DType::bfloat16}) {
    const Tensor dense = Tensor::ones({1024, 1024}, dtype, Device::cuda);
    for (const Tensor& x : {dense, dense.transpose(0, 1)}) {
      const int64_t before = memory_stats(Device::cuda).bytes_in_use;
      reset_peak_memory();
      CHECK_EQ(local::reduce(ReduceOp::sum, x, {0, 1}, compute_type(dtype)).item<int64_t>(),
               1 << 20);
      CHECK_LE(memory_stats(Device::cuda).peak_bytes - before, x.nbytes() / 3);
    }
  }
}

TEST_CASE("the GPU's scatters and rows are accurate with many terms") {
  constexpr int64_t kTerms = 3000;
  const auto scattered = [](Device on) {
    Tensor target = Tensor::ones({2, 3}, DType::float32, on);
    local::scatter(target, 0, Tensor::ones({kTerms, 1}, DType::int64, on),
                   Tensor::full({kTerms, 3}, 1.1, DType::float32, on), ReduceOp::sum);
    return target;
  };
  CHECK(gpu_gives_same_bits(scattered));
  CHECK_LE(
      deviation(scattered(Device::cuda).narrow(0, 1, 1), Tensor::full({1, 3}, 1 + 1.1 * kTerms)),
      1e-6);

  constexpr int64_t kWidth = 3'000'001;
  const Tensor total = Tensor::empty({1}, DType::float32, Device::cuda);
  cuda_kernels().fused().sum_exponentials(
      Tensor::full({1, kWidth}, 0.1, DType::float32, Device::cuda),
      Tensor::zeros({1}, DType::float32, Device::cuda), total);
  CHECK_LE(deviation(total, Tensor::full({1}, std::exp(0.1) * kWidth)), 5e-6);
}

}  // namespace
}  // namespace tessera::testing
