#pragma once

// Kernels that work row by row give each row a team: a warp, or for a long row a whole block.

#include "tessera/tensor/cuda/launch.cuh"

namespace tessera::detail::cuda {

constexpr int kLargestTeam = 512;

/// A team (x) for each of `rows` (y), to go with `for_each_row`.
inline Grid team_each(int64_t rows, int64_t width) {
  if (width > 16 * kWarp) return {rows, dim3(power_of_two_for(width / 8, kLargestTeam))};
  const unsigned teams = power_of_two_for(rows, 4);
  return {ceil_div(rows, teams), dim3(kWarp, teams)};
}

template <class Body>
__device__ void for_each_row(int64_t rows, const Body& body) {
  const int64_t step = int64_t{gridDim.x} * blockDim.y;
  for (int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y; row < rows; row += step)
    body(row);
}

/// The calling thread's share of a row. It is the same at every call.
template <int kAtOnce = 4, class Body>
__device__ void for_each_column(int64_t width, const Body& body) {
#pragma unroll kAtOnce
  for (int64_t column = threadIdx.x; column < width; column += blockDim.x) body(column);
}

template <MapOp step, class T>
__device__ T warp_reduce(T value) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value = apply<step, T>(value, __shfl_xor_sync(0xffffffffU, value, distance), 0);
  }
  return value;
}

/// The whole team must call it, and all get the result.
template <MapOp step, class T>
__device__ T team_reduce(T value) {
  __shared__ T of_warps[kLargestTeam / kWarp];
  value = warp_reduce<step>(value);
  if (blockDim.x == kWarp) return value;
  if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = of_warps[0];
  for (unsigned warp = 1; warp < blockDim.x / kWarp; ++warp)
    value = apply<step, T>(value, of_warps[warp], 0);
  __syncthreads();
  return value;
}

/// The sum of `term(column)` over the row, in stretches, so that a long row has a short one's
/// error.
template <class T, int kAtOnce = 4, class Term>
__device__ T row_sum(int64_t width, const Term& term) {
  const int64_t stretch = int64_t{256} * blockDim.x;
  double total = 0;
  for (int64_t first = 0; first < width; first += stretch) {
    T sum = 0;
    for_each_column<kAtOnce>(lesser(stretch, width - first),
                             [&](int64_t column) { sum += term(first + column); });
    total += sum;
  }
  return team_reduce<MapOp::add>(static_cast<T>(total));
}

/// The greatest of `least` and the row's terms. NaN wins.
template <class T, int kAtOnce = 4, class Term>
__device__ T row_maximum(int64_t width, T least, const Term& term) {
  for_each_column<kAtOnce>(
      width, [&](int64_t column) { least = apply<MapOp::maximum, T>(least, term(column), 0); });
  return team_reduce<MapOp::maximum>(least);
}

}  // namespace tessera::detail::cuda
