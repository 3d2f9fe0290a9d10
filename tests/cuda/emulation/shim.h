#pragma once

// Included before the .cu files, it lets the host's compiler build them. The real CUDA headers
// supply the types and the half conversions, and this file what only nvcc knows.

#include <bit>
#include <cstring>
#include <functional>

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): CUDA's own names.

// Blocks run one after the other, so one copy serves them all.
#undef __shared__
#define __shared__ static
#define __launch_bounds__(...)
#undef __forceinline__
#define __forceinline__ inline

#include <cuda_runtime.h>

#include "tests/cuda/emulation/threads.h"

inline const uint3& threadIdx = emulation::place.thread;
inline const uint3& blockIdx = emulation::place.block;
inline const dim3& blockDim = emulation::place.threads;
inline const dim3& gridDim = emulation::place.blocks;

inline void __syncthreads() { emulation::block_barrier(); }

template <class T>
T __shfl_xor_sync(unsigned lanes, T value, int distance) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = emulation::exchange_in_warp(lanes, bits, distance);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

inline unsigned __ballot_sync(unsigned lanes, bool vote) {
  return emulation::vote_in_warp(lanes, vote);
}

inline void __stwb(uint4* to, uint4 value) { *to = value; }

inline float __fmul_rn(float a, float b) { return a * b; }

inline int __ffs(int bits) { return __builtin_ffs(bits); }

inline int atomicCAS(int* address, int expected, int value) {
  const int found = *address;
  if (found == expected) *address = value;
  return found;
}

inline long long __double_as_longlong(double value) { return std::bit_cast<long long>(value); }

namespace emulation {

/// Queues `run(a copy of the arguments)` for every thread of the grid.
cudaError_t queue_kernel(const cudaLaunchConfig_t& config, const void* kernel,
                         const void* arguments, size_t bytes,
                         const std::function<void(const void*)>& run);

template <class Arguments>
cudaError_t launch_kernel(const cudaLaunchConfig_t* config, void (*kernel)(Arguments),
                          const Arguments& arguments) {
  return queue_kernel(*config, reinterpret_cast<const void*>(kernel), &arguments, sizeof arguments,
                      [kernel](const void* copy) { kernel(*static_cast<const Arguments*>(copy)); });
}

}  // namespace emulation

#define cudaLaunchKernelEx ::emulation::launch_kernel

// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
