#pragma once

// The two products of attention, by single warps as on Ampere or by warpgroups as on Hopper. Those
// of warpgroups run while the threads go on, so nothing may touch the operands or the sum of a
// product between its start and `finish`.

#include "tessera/tensor/cuda/fragments.cuh"
#include "tessera/tensor/cuda/warpgroups.cuh"

namespace tessera::detail::cuda {

/// Each warp has `kRows` rows of the block's own matrices.
template <class Half, int kRows, bool kByWarpgroups>
struct TileProducts;

template <class Half, int kRows>
struct TileProducts<Half, kRows, false> {
  /// The first of the rows that are multiplied together with the calling warp's.
  __device__ __forceinline__ static int first_row() { return warp() * kRows; }

  /// sum = a b', for the warp's rows of `a` and the first kColumns rows of `b`.
  template <int kColumns, int kDepth>
  __device__ __forceinline__ static void start_rows(Fragments<kRows, kColumns>& sum,
                                                    SharedRows<kDepth> a, SharedRows<kDepth> b) {
    sum = {};
#pragma unroll
    for (int k = 0; k < kDepth / 16; ++k) {
      uint32_t left[kRows / 16][4];
#pragma unroll
      for (int m = 0; m < kRows / 16; ++m)
        a.from_row(first_row()).template load<false, false>(m, k, left[m]);
#pragma unroll
      for (int n = 0; n < kColumns / 16; ++n) {
        uint32_t right[4];
        b.template load<false, true>(n, k, right);
        add_square(sum, n, left, right);
      }
    }
  }

  /// sum += a b, for the first kColumns columns of `b`.
  template <int kColumns, int kInner, int kDepth>
  __device__ __forceinline__ static void start_adding(Fragments<kRows, kColumns>& sum,
                                                      HalfFragments<Half, kRows, kInner>& a,
                                                      SharedRows<kDepth> b) {
#pragma unroll
    for (int k = 0; k < kInner / 16; ++k) {
#pragma unroll
      for (int n = 0; n < kColumns / 16; ++n) {
        uint32_t right[4];
        b.template load<true, false>(k, n, right);
        add_square(sum, n, a.blocks[k], right);
      }
    }
  }

  /// Waits for the product into `sum`, after which `kLater` others were started.
  template <int kLater = 0, int kColumns>
  __device__ __forceinline__ static void finish(Fragments<kRows, kColumns>& /*sum*/) {}

 private:
  /// Adds the product of the 16 columns `left` and the square `right` to the n-th 16 columns.
  template <int kColumns>
  __device__ __forceinline__ static void add_square(Fragments<kRows, kColumns>& sum, int n,
                                                    const uint32_t (&left)[kRows / 16][4],
                                                    const uint32_t (&right)[4]) {
#pragma unroll
    for (int m = 0; m < kRows / 16; ++m) {
      multiply_add<Half>(sum.values[m][2 * n], left[m], right[0], right[1]);
      multiply_add<Half>(sum.values[m][2 * n + 1], left[m], right[2], right[3]);
    }
  }
};

template <class Half>
struct TileProducts<Half, 16, true> {
  __device__ __forceinline__ static int first_row() { return warpgroup() * kWarpgroupRows; }

  template <int kColumns, int kDepth>
  __device__ __forceinline__ static void start_rows(Fragments<16, kColumns>& sum,
                                                    SharedRows<kDepth> a, SharedRows<kDepth> b) {
    const SharedRows<kDepth> own = a.from_row(first_row());
    pin_all(sum);
    open_batch();
#pragma unroll
    for (int k = 0; k < kDepth / 16; ++k) {
      multiply_rows_async<Half, kColumns>(sum.values[0], own.descriptor(0, k), b.descriptor(0, k),
                                          k > 0);
    }
    close_batch();
  }

  template <int kColumns, int kInner, int kDepth>
  __device__ __forceinline__ static void start_adding(Fragments<16, kColumns>& sum,
                                                      HalfFragments<Half, 16, kInner>& a,
                                                      SharedRows<kDepth> b) {
    constexpr int kAtOnce = std::min(kColumns, 128);
    pin_all(sum);
#pragma unroll
    for (int i = 0; i < kInner / 4; ++i) pin(a.blocks[i / 4][0][i % 4]);
    open_batch();
#pragma unroll
    for (int k = 0; k < kInner / 16; ++k) {
#pragma unroll
      for (int first = 0; first < kColumns; first += kAtOnce) {
        multiply_add_async<Half, kAtOnce>(&sum.values[0][first / 8], a.blocks[k][0],
                                          b.descriptor(k, first / 16));
      }
    }
    close_batch();
  }

  template <int kLater = 0, int kColumns>
  __device__ __forceinline__ static void finish(Fragments<16, kColumns>& sum) {
    wait_for_batches<kLater>();
    pin_all(sum);
  }

 private:
  template <int kColumns>
  __device__ __forceinline__ static void pin_all(Fragments<16, kColumns>& sum) {
    sum.for_each([](float& x, int, int) { pin(x); });
  }
};

}  // namespace tessera::detail::cuda
