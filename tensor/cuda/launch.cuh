#pragma once

#include <algorithm>
#include <bit>

#include <cuda_runtime.h>

#include "tessera/tensor/cuda/cuda_kernels.h"
#include "tessera/tensor/cuda/gpu.h"

namespace tessera::detail::cuda {

constexpr int kWarp = 32;
constexpr int kBlockThreads = 256;
/// Enough to fill any GPU many times over. Kernels loop over the work that is left.
constexpr int64_t kMostBlocks = int64_t{1} << 20;
constexpr int kSharedBytesWithoutAsking = 48 << 10;

struct Grid {
  int64_t blocks;
  dim3 threads;
  /// A kernel with dynamic shared memory has no registers to spare for a loop, and gets all its
  /// blocks.
  int shared_bytes = 0;
};

/// Queues `kernel(arguments)`. Every kernel takes one struct.
template <class Arguments>
void launch(void (*kernel)(Arguments), Grid grid, const Arguments& arguments,
            cudaStream_t stream = Gpu::current().stream()) {
  static_assert(sizeof(Arguments) <= 4096 && std::is_trivially_copyable_v<Arguments>);
  if (grid.blocks == 0) return;
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(static_cast<unsigned>(
      grid.shared_bytes > 0 ? grid.blocks : std::min(grid.blocks, kMostBlocks)));
  config.blockDim = grid.threads;
  config.stream = stream;
  config.dynamicSmemBytes = grid.shared_bytes;
  if (grid.shared_bytes > kSharedBytesWithoutAsking) {
    check(cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel),
                               cudaFuncAttributeMaxDynamicSharedMemorySize, grid.shared_bytes),
          "asking for shared memory");
  }
  check(cudaLaunchKernelEx(&config, kernel, arguments), "starting a kernel");
}

/// A thread for each of `count` items, to go with `for_each_item`.
inline Grid thread_each(int64_t count) {
  const int64_t threads = std::clamp<int64_t>(round_up(count, kWarp), kWarp, kBlockThreads);
  return {ceil_div(count, threads), dim3(static_cast<unsigned>(threads))};
}

template <class Body>
__device__ void for_each_item(int64_t count, const Body& body) {
  const int64_t step = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += step) body(i);
}

/// The least power of two that reaches `count`, or else `most`.
inline unsigned power_of_two_for(int64_t count, int64_t most) {
  return std::bit_ceil(static_cast<unsigned>(std::clamp<int64_t>(count, 1, most)));
}

template <class T>
__device__ T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
__device__ T greater(T a, T b) {
  return b > a ? b : a;
}

}  // namespace tessera::detail::cuda
