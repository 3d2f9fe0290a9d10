#pragma once

// Hopper's products (wgmma). Four warps, a *warpgroup*, multiply 64 rows together while their
// threads go on. Each warp has 16 of the rows, in the fragments that tensor_cores.cuh describes.
// The emulation defines the same functions from the layouts in the PTX manual.

#include "tessera/tensor/cuda/tensor_cores.cuh"

namespace tessera::detail::cuda {

constexpr int kWarpgroupRows = 64;

/// Which of the two ways to multiply the code that is being compiled has. The emulation has both.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
constexpr bool is_compiled(bool by_warpgroups) { return by_warpgroups; }
#elif defined(__CUDACC__)
constexpr bool is_compiled(bool by_warpgroups) { return !by_warpgroups; }
#else
constexpr bool is_compiled(bool /*by_warpgroups*/) { return true; }
#endif

/// The calling thread's, in a form that the compiler knows to be alike in a warp.
__device__ int warpgroup();

/// Lets products read what the calling thread has copied to shared memory, after a barrier.
__device__ void publish_copies();

/// A batch of products lies between these two. Its registers must not be touched until
/// `wait_for_batches` leaves only later batches under way.
__device__ void open_batch();
__device__ void close_batch();
template <int kLeft>
__device__ void wait_for_batches();

/// Keeps the compiler from moving a use of the register across the calls above.
__device__ void pin(float& x);
__device__ void pin(uint32_t& x);

/// sum = a b' or, if it `adds`, sum += a b'. `a` and `b` are descriptors of 16 columns.
template <class Half, int kColumns>
__device__ void multiply_rows_async(float (*sum)[4], uint64_t a, uint64_t b, bool adds);

/// sum += a b, for the descriptor of 16 rows of `b`.
template <class Half, int kColumns>
__device__ void multiply_add_async(float (*sum)[4], const uint32_t (&a)[4], uint64_t b);

#ifdef __CUDACC__

__device__ __forceinline__ int warpgroup() {
  return __shfl_sync(0xffffffffU, static_cast<int>(threadIdx.x / 128), 0);
}

__device__ __forceinline__ void publish_copies() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ __forceinline__ void open_batch() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void close_batch() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kLeft>
__device__ void wait_for_batches() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kLeft) : "memory");
}

__device__ __forceinline__ void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
__device__ __forceinline__ void pin(uint32_t& x) { asm volatile("" : "+r"(x)::"memory"); }

// An instruction names each of its registers: first the sums, and then the other operands.
// clang-format off
#define TESSERA_SUMS_8(i) "+f"(sum[i][0]), "+f"(sum[i][1]), "+f"(sum[i][2]), "+f"(sum[i][3])
#define TESSERA_SUMS_32(i) \
  TESSERA_SUMS_8(i), TESSERA_SUMS_8(i + 1), TESSERA_SUMS_8(i + 2), TESSERA_SUMS_8(i + 3)
#define TESSERA_SUMS_64(i) TESSERA_SUMS_32(i), TESSERA_SUMS_32(i + 4)
#define TESSERA_SUMS_128(i) TESSERA_SUMS_64(i), TESSERA_SUMS_64(i + 8)
#define TESSERA_NAMES_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define TESSERA_NAMES_64 TESSERA_NAMES_32 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define TESSERA_NAMES_128 TESSERA_NAMES_64 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define TESSERA_WGMMA_OF(type, n, adds, others, ...)                                     \
  asm volatile("{ .reg .pred adds; setp.ne.b32 adds, " adds ", 0;"                       \
               "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type           \
               " {" TESSERA_NAMES_##n "}, " others "; }" : TESSERA_SUMS_##n(0) : __VA_ARGS__)
#define TESSERA_WGMMA(n, ...)                                   \
  if constexpr (kColumns == n && std::is_same_v<Half, __half>) { \
    TESSERA_WGMMA_OF("f16", n, __VA_ARGS__);                    \
  } else if constexpr (kColumns == n) {                         \
    TESSERA_WGMMA_OF("bf16", n, __VA_ARGS__);                   \
  }

template <class Half, int kColumns>
__device__ void multiply_rows_async(float (*sum)[4], uint64_t a, uint64_t b, bool adds) {
  static_assert(kColumns == 32 || kColumns == 64 || kColumns == 128);
  TESSERA_WGMMA(32, "%18", "%16, %17, adds, 1, 1, 0, 0", "l"(a), "l"(b), "r"(int{adds}))
  TESSERA_WGMMA(64, "%34", "%32, %33, adds, 1, 1, 0, 0", "l"(a), "l"(b), "r"(int{adds}))
  TESSERA_WGMMA(128, "%66", "%64, %65, adds, 1, 1, 0, 0", "l"(a), "l"(b), "r"(int{adds}))
}

template <class Half, int kColumns>
__device__ void multiply_add_async(float (*sum)[4], const uint32_t (&a)[4], uint64_t b) {
  static_assert(kColumns == 64 || kColumns == 128);
  TESSERA_WGMMA(64, "1", "{%32, %33, %34, %35}, %36, adds, 1, 1, 1",
                "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
  TESSERA_WGMMA(128, "1", "{%64, %65, %66, %67}, %68, adds, 1, 1, 1",
                "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
}
// clang-format on

#endif

}  // namespace tessera::detail::cuda
