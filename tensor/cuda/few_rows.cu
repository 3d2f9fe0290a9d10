// Products of a few rows with a large matrix of halves, as in decoding. Their time is that of
// reading the matrix, so each of its elements is read once and as it is.

#include "tessera/tensor/cuda/alignment.h"
#include "tessera/tensor/cuda/elements.cuh"
#include "tessera/tensor/cuda/teams.cuh"

namespace tessera::detail::cuda {
namespace {

/// `Row` is float or `Half`, and the type of the rows and of the result.
template <class Row, class Half>
struct FewRows {
  __device__ void store(int row, int64_t column, float sum) const {
    Row& target = out[row * n + column];
    target = Row(adds ? static_cast<float>(target) + sum : sum);
  }

  /// Contiguous [m, k].
  const Row* x;
  const Half* weights;
  int64_t k_stride;
  int64_t n_stride;
  Row* out;
  int m;
  int64_t n;
  int64_t k;
  bool adds;
};

/// So many loads of a lane are under way at once.
constexpr int kPacksAtOnce = 4;

/// For weights whose columns are dense and aligned: a warp takes one, 16 bytes a lane at a time.
template <class Row, class Half>
__global__ void few_rows_by_column_kernel(const __grid_constant__ FewRows<Row, Half> a) {
  for_each_row(a.n, [&](int64_t column) {
    const auto* packs = reinterpret_cast<const Pack<Half, 8>*>(a.weights + column * a.n_stride);
    float sums[kFewRows] = {};
#pragma unroll 1
    for (int64_t first = threadIdx.x; first < a.k / 8; first += kPacksAtOnce * kWarp) {
      Pack<Half, 8> weights[kPacksAtOnce];
#pragma unroll
      for (int j = 0; j < kPacksAtOnce; ++j)
        weights[j] = packs[lesser(first + j * kWarp, a.k / 8 - 1)];
#pragma unroll
      for (int row = 0; row < kFewRows; ++row) {
        if (row >= a.m) break;
#pragma unroll
        for (int j = 0; j < kPacksAtOnce; ++j) {
          const int64_t pack = first + j * kWarp;
          if (pack >= a.k / 8) continue;
          const Pack<Row, 8> x = reinterpret_cast<const Pack<Row, 8>*>(a.x + row * a.k)[pack];
          for (int i = 0; i < 8; ++i)
            sums[row] += static_cast<float>(x[i]) * static_cast<float>(weights[j][i]);
        }
      }
    }
#pragma unroll
    for (int row = 0; row < kFewRows; ++row) {
      if (row >= a.m) continue;
      const float sum = warp_reduce<MapOp::add>(sums[row]);
      if (threadIdx.x == 0) a.store(row, column, sum);
    }
  });
}

constexpr int kStripColumns = 16;
constexpr int kStripThreads = 512;

/// For any strides: a block takes a strip of neighbouring columns, and its threads (y) share out k.
template <class Row, class Half>
__global__ void few_rows_by_strip_kernel(const __grid_constant__ FewRows<Row, Half> a) {
  __shared__ float terms[kStripThreads / kStripColumns][kStripColumns];
  for (int64_t strip = blockIdx.x; strip * kStripColumns < a.n; strip += gridDim.x) {
    const int64_t column = strip * kStripColumns + threadIdx.x;
    float sums[kFewRows] = {};
#pragma unroll 4
    for (int64_t i = threadIdx.y; i < (column < a.n ? a.k : 0); i += blockDim.y) {
      const auto weight = static_cast<float>(a.weights[i * a.k_stride + column * a.n_stride]);
#pragma unroll
      for (int row = 0; row < kFewRows; ++row) {
        if (row < a.m) sums[row] += static_cast<float>(a.x[row * a.k + i]) * weight;
      }
    }
#pragma unroll
    for (int row = 0; row < kFewRows; ++row) {
      if (row >= a.m) continue;
      terms[threadIdx.y][threadIdx.x] = sums[row];
      __syncthreads();
      if (threadIdx.y == 0 && column < a.n) {
        float sum = 0;
#pragma unroll 1
        for (unsigned i = 0; i < blockDim.y; ++i) sum += terms[i][threadIdx.x];
        a.store(row, column, sum);
      }
      __syncthreads();
    }
  }
}

template <class Row, class Half>
void multiply_as(const Tensor& x, const Tensor& weights, bool adds, const Tensor& out) {
  const FewRows<Row, Half> a{on_gpu<Row>(x),
                             on_gpu<Half>(weights),
                             weights.strides()[1],
                             weights.strides()[2],
                             on_gpu<Row>(out),
                             static_cast<int>(x.size(1)),
                             weights.size(2),
                             x.size(2),
                             adds};
  const bool aligned = is_aligned_address(a.x) && is_aligned_address(a.weights) &&
                       a.k % kPackWidth == 0 && a.n_stride % kPackWidth == 0;
  if (aligned && a.k_stride == 1)
    return launch(few_rows_by_column_kernel<Row, Half>, team_each(a.n, kWarp), a);
  const unsigned sharers = power_of_two_for(a.k / 4, kStripThreads / kStripColumns);
  launch(few_rows_by_strip_kernel<Row, Half>,
         {ceil_div(a.n, kStripColumns), dim3(kStripColumns, sharers)}, a);
}

}  // namespace

void multiply_few_rows(const Tensor& a, const Tensor& b, bool adds, const Tensor& out) {
  const Tensor x = a.contiguous();
  const auto with_half = [&]<class Half>(Half /*type*/) {
    is_half(x.dtype()) ? multiply_as<Half, Half>(x, b, adds, out)
                       : multiply_as<float, Half>(x, b, adds, out);
  };
  b.dtype() == DType::float16 ? with_half(__half()) : with_half(__nv_bfloat16());
}

}  // namespace tessera::detail::cuda
