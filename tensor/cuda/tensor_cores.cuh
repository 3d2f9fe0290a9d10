#pragma once

// The few PTX instructions that fused attention needs. Shared memory is named by 32-bit addresses,
// as in PTX. The emulation defines the same functions from the layouts in the PTX manual.
//
// A warp holds a matrix as fragments. With g = lane / 4 and t = lane % 4, a lane has the elements
// (g, 2t) and (g, 2t + 1) of each 8 x 8 block, and halves lie two to a register.

#include <cstdint>

#include <cuda_bf16.h>
#include <cuda_fp16.h>

namespace tessera::detail::cuda {

/// The start of the block's dynamic shared memory, a multiple of 1024.
__device__ uint32_t shared_memory();
/// Two floats there.
__device__ float2 load_shared(uint32_t from);

/// Starts to copy 16 aligned bytes to shared memory, or to write zeros there unless it `reads`.
/// Then `from` need not exist.
__device__ void copy_async(uint32_t to, const void* from, bool reads);
/// Waits for the calling thread's copies. Other threads see them after a barrier.
__device__ void wait_for_copies();

/// Loads four 8 x 8 blocks of halves, or their transposes. Lane l gives the address of row l % 8 of
/// block l / 8.
template <bool kTransposed>
__device__ void load_blocks(uint32_t row, uint32_t (&blocks)[4]);

/// sum += a b, for a 16 x 16 `a` and a 16 x 8 `b`. The blocks of `a` are its top left, bottom left,
/// top right and bottom right. Those of `b` are its top and bottom, each transposed. `sum` has the
/// lane's two elements of the top block and then those of the bottom one.
template <class Half>
__device__ void multiply_add(float (&sum)[4], const uint32_t (&a)[4], uint32_t b_top,
                             uint32_t b_bottom);

/// Within 2 units in the last place, and zero for what would be subnormal.
__device__ float fast_exp2(float x);

/// Two neighbours of a fragment, rounded to the nearest.
template <class Half>
__device__ __forceinline__ uint32_t pair_of(float first, float second) {
  if constexpr (std::is_same_v<Half, __half>) {
    const __half2_raw pair = __floats2half2_rn(first, second);
    return uint32_t{pair.y} << 16 | pair.x;
  } else {
    const __nv_bfloat162_raw pair = __floats2bfloat162_rn(first, second);
    return uint32_t{pair.y} << 16 | pair.x;
  }
}

#ifdef __CUDACC__

// Before Ampere these do nothing. The kernels then fail their first check, and are not used.
#if __CUDA_ARCH__ >= 800
#define TESSERA_AMPERE(...) asm volatile(__VA_ARGS__)
#else
#define TESSERA_AMPERE(...)
#endif

__device__ __forceinline__ uint32_t shared_memory() {
  extern __shared__ __align__(1024) unsigned char bytes[];
  return static_cast<uint32_t>(__cvta_generic_to_shared(bytes));
}

__device__ __forceinline__ float2 load_shared(uint32_t from) {
  return *static_cast<const float2*>(__cvta_shared_to_generic(from));
}

__device__ __forceinline__ void copy_async(uint32_t to, const void* from, bool reads) {
  TESSERA_AMPERE("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to),
                 "l"(__cvta_generic_to_global(from)), "r"(reads ? 16 : 0)
                 : "memory");
}

__device__ __forceinline__ void wait_for_copies() {
  TESSERA_AMPERE("cp.async.wait_all;" ::: "memory");
}

// clang-format off
template <bool kTransposed>
__device__ void load_blocks(uint32_t row, uint32_t (&blocks)[4]) {
#define TESSERA_LOAD(trans)                                                                \
  TESSERA_AMPERE("ldmatrix.sync.aligned.m8n8.x4" trans ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(blocks[0]), "=r"(blocks[1]), "=r"(blocks[2]), "=r"(blocks[3]) : "r"(row))
  if constexpr (kTransposed) {
    TESSERA_LOAD(".trans");
  } else {
    TESSERA_LOAD("");
  }
#undef TESSERA_LOAD
}

template <class Half>
__device__ void multiply_add(float (&sum)[4], const uint32_t (&a)[4], uint32_t b_top,
                             uint32_t b_bottom) {
#define TESSERA_MULTIPLY(type)                                                             \
  TESSERA_AMPERE("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "            \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"         \
                 : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                  \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_top), "r"(b_bottom))
  if constexpr (std::is_same_v<Half, __half>) {
    TESSERA_MULTIPLY("f16");
  } else {
    TESSERA_MULTIPLY("bf16");
  }
#undef TESSERA_MULTIPLY
}

__device__ __forceinline__ float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
// clang-format on

#undef TESSERA_AMPERE

#endif

}  // namespace tessera::detail::cuda
