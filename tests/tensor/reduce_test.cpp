// Reductions of operands that are too large to convert or copy at once.

#include "tessera/tensor/detail/local_ops.h"

#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

using namespace detail;
using enum DType;

/// Dense, transposed, with gaps, with a dim reversed, and broadcast.
std::vector<Tensor> views_of(const Tensor& x) {
  return {x, x.permute({2, 0, 1}), x.narrow(2, 1, x.size(2) - 1),
          x.narrow(1, x.size(1) - 1, x.size(1), -1), x.narrow(0, 0, 1).expand(x.shape())};
}

/// One dim after the other, each dense and in float64, where the kernel needs no pieces.
Tensor plainly(ReduceOp op, const Tensor& x, const Dims& dims) {
  Tensor result = x.to(float64).contiguous();
  for (const int dim : dims) result = local::reduce(op, result, {dim}, float64);
  return result;
}

TEST_CASE("a reduction in pieces has the values of a plain one") {
  // Mostly zeros, so that sums are exact in a half type and truth values differ.
  const Shape shape = {3, 301, 307};
  Tensor values = Tensor::zeros(shape);
  float* data = values.mutable_data<float>();
  for (int64_t i = 0; i < numel(shape); i += 2309) data[i] = 1 + i % 3;
  for (const DType dtype : {boolean, uint8, int32, int64, float16, bfloat16, float32, float64}) {
    for (const Tensor& x : views_of(values.to(dtype))) {
      for (const Dims& dims : {Dims{0}, Dims{1}, Dims{2}, Dims{0, 2}, Dims{0, 1, 2}}) {
        INFO(to_string(dtype), to_string(x.strides()), to_string(dims));
        const DType total = is_floating(dtype) ? dtype : int64;
        const Tensor greatest = plainly(ReduceOp::max, x, dims);
        CHECK(identical(local::reduce(ReduceOp::sum, x, dims, total),
                        plainly(ReduceOp::sum, x, dims).to(total)));
        CHECK(identical(local::reduce(ReduceOp::max, x, dims, dtype), greatest.to(dtype)));
        CHECK(identical(local::reduce(ReduceOp::max, x, dims, boolean), greatest.to(boolean)));
      }
    }
  }
  Tensor ones = Tensor::ones(shape);
  ones.mutable_data<float>()[5] = -2;
  ones.mutable_data<float>()[numel(shape) - 1] = 0.25;
  const Tensor x = ones.to(bfloat16).transpose(0, 2);
  CHECK_EQ(local::reduce(ReduceOp::prod, x, {0, 1, 2}, bfloat16).item<float>(), -0.5);
  CHECK_EQ(local::reduce(ReduceOp::min, x, {0, 1, 2}, bfloat16).item<float>(), -2);
  CHECK(local::reduce(ReduceOp::min, x, {0, 1, 2}, boolean).item<bool>());
}

TEST_CASE("beside its result, a reduction takes a small part of its operand's memory") {
  for (const DType dtype : {boolean, int32, bfloat16, float32}) {
    for (const Tensor& x : views_of(Tensor::ones({2, 1024 / item_size(dtype), 2048}, dtype))) {
      for (const Dims& dims : {Dims{0}, Dims{1}, Dims{0, 2}, Dims{0, 1, 2}}) {
        for (const auto& [op, result] :
             {std::pair{ReduceOp::sum, is_floating(dtype) ? dtype : int64},
              {ReduceOp::min, dtype},
              {ReduceOp::max, boolean}}) {
          const int64_t before = memory_stats().bytes_in_use;
          reset_peak_memory();
          const Tensor y = local::reduce(op, x, dims, result);
          CHECK_LE(memory_stats().peak_bytes - before - y.nbytes(), x.nbytes() / 3);
        }
      }
    }
  }
}

}  // namespace
}  // namespace tessera::testing
