#include "tessera/tensor/cuda/elements.cuh"
#include "tessera/tensor/cuda/teams.cuh"

namespace tessera::detail::cuda {
namespace {

struct QuantizedArguments {
  QuantizedArguments(const QuantizedRows& rows, const Tensor& result)
      : codes(on_gpu<uint8_t>(rows.codes)),
        scales(on_gpu<__nv_bfloat16>(rows.scales)),
        n(rows.codes.size(0)),
        k(rows.codes.size(1)),
        stride(rows.codes.strides()[0]),
        groups(rows.scales.size(1)),
        first(rows.first),
        out(result) {}

  __device__ float weight(int64_t row, int64_t column) const {
    return static_cast<float>(codes[row * stride + column] - kZeroCode) *
           __bfloat162float(scales[row * groups + (first + column) / kQuantizedGroup]);
  }

  const uint8_t* codes;
  const __nv_bfloat16* scales;
  int64_t n;
  int64_t k;
  int64_t stride;
  int64_t groups;
  int64_t first;
  Elements out;
  /// Of a product, at most `kFewRows`.
  const float* x = nullptr;
  int m = 0;
};

/// A warp takes a row of weights.
__global__ void quantized_product_kernel(const __grid_constant__ QuantizedArguments a) {
  for_each_row(a.n, [&](int64_t row) {
    float sums[kFewRows] = {};
#pragma unroll 4
    for (int64_t column = threadIdx.x; column < a.k; column += kWarp) {
      const float weight = a.weight(row, column);
#pragma unroll
      for (int i = 0; i < kFewRows; ++i) {
        if (i < a.m) sums[i] += a.x[i * a.k + column] * weight;
      }
    }
#pragma unroll
    for (int i = 0; i < kFewRows; ++i) {
      if (i >= a.m) continue;
      const float sum = warp_reduce<MapOp::add>(sums[i]);
      if (threadIdx.x == 0) a.out.at<float>(i * a.n + row) += sum;
    }
  });
}

__global__ void dequantize_kernel(const __grid_constant__ QuantizedArguments a) {
  for_each_item(a.n * a.k, [&](int64_t i) { a.out.store_float(i, a.weight(i / a.k, i % a.k)); });
}

}  // namespace

void CudaKernels::quantized_product(const Tensor& x, const QuantizedRows& rows,
                                    const Tensor& out) const {
  for (int64_t first = 0; first < x.size(0); first += kFewRows) {
    const int64_t count = std::min<int64_t>(kFewRows, x.size(0) - first);
    QuantizedArguments a(rows, out.narrow(0, first, count));
    a.x = on_gpu<float>(x.narrow(0, first, count));
    a.m = static_cast<int>(count);
    launch(quantized_product_kernel, team_each(a.n, kWarp), a);
  }
}

void CudaKernels::dequantize(const QuantizedRows& rows, const Tensor& out) const {
  launch(dequantize_kernel, thread_each(out.numel()), QuantizedArguments(rows, out));
}

}  // namespace tessera::detail::cuda
