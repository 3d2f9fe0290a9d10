#pragma once

// Matrices of halves in shared memory, and their products in a warp's registers. A block has four
// warps. Every loop over fragments is unrolled, or they could not stay in registers.

#include "tessera/tensor/cuda/launch.cuh"
#include "tessera/tensor/cuda/tensor_cores.cuh"

namespace tessera::detail::cuda {

constexpr int kFusedThreads = 4 * kWarp;

__device__ __forceinline__ int lane() { return static_cast<int>(threadIdx.x % kWarp); }
__device__ __forceinline__ int warp() { return static_cast<int>(threadIdx.x / kWarp); }

/// A warp's [kRows, kColumns] of floats. A lane has kRows / 8 of the rows, and a quarter of the
/// columns of each. The four lanes of a quad have the same rows.
template <int kRows, int kColumns>
struct Fragments {
  static constexpr int kOwnRows = kRows / 8;
  static constexpr int kOwnColumns = kColumns / 4;

  /// Where the lane's i-th row and j-th column lie in the matrix.
  __device__ __forceinline__ static int row(int i) { return 8 * i + lane() / 4; }
  __device__ __forceinline__ static int column(int j) { return j / 2 * 8 + lane() % 4 * 2 + j % 2; }

  __device__ __forceinline__ float& at(int i, int j) {
    return values[i / 2][j / 2][i % 2 * 2 + j % 2];
  }

  /// Calls `body(value, i, j)`.
  template <class Body>
  __device__ __forceinline__ void for_each(const Body& body) {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
#pragma unroll
      for (int j = 0; j < kOwnColumns; ++j) body(at(i, j), i, j);
    }
  }

  /// Puts `filler` where the bit i * kOwnColumns + j of `kept` is zero.
  __device__ __forceinline__ void keep(uint64_t kept, float filler) {
    static_assert(kOwnRows * kOwnColumns <= 64);
    for_each(
        [&](float& x, int i, int j) { x = (kept >> (i * kOwnColumns + j) & 1) != 0 ? x : filler; });
  }

  float values[kRows / 16][kColumns / 8][4] = {};
};

/// Of one value from each lane of a quad.
__device__ __forceinline__ float quad_sum(float x) {
  x += __shfl_xor_sync(0xffffffffU, x, 1);
  return x + __shfl_xor_sync(0xffffffffU, x, 2);
}

__device__ __forceinline__ float quad_maximum(float x) {
  x = fmaxf(x, __shfl_xor_sync(0xffffffffU, x, 1));
  return fmaxf(x, __shfl_xor_sync(0xffffffffU, x, 2));
}

/// Rows of `kDepth` halves in shared memory, in chunks of 16 bytes. Chunk c of row r lies at place
/// c ^ (r % 8), so that the eight rows of a block are in different banks.
template <int kDepth>
struct SharedRows {
  static constexpr int kRowBytes = 2 * kDepth;

  __device__ __forceinline__ SharedRows from_row(int row) const {
    return {address + row * kRowBytes};
  }

  /// The whole block starts to copy `kRows` rows from `address_of(row)`. Those from `count` on, and
  /// the columns from `depth` on, become zeros.
  template <int kRows, class AddressOf>
  __device__ __forceinline__ void fetch(int count, int depth, const AddressOf& address_of) const {
    constexpr int kChunks = kDepth / 8;
    const int chunk = static_cast<int>(threadIdx.x % kChunks);
    const bool is_inside = chunk * 8 < depth;
    // Unrolled, it would keep an address for each row in the registers.
#pragma unroll 1
    for (int first = 0; first < kRows; first += kFusedThreads / kChunks) {
      const int row = first + static_cast<int>(threadIdx.x / kChunks);
      copy_async(address + row * kRowBytes + (chunk ^ (row & 7)) * 16,
                 address_of(lesser(row, count - 1)) + (is_inside ? chunk * 16 : 0),
                 is_inside && row < count);
    }
  }

  /// The blocks of the 16 x 16 square at (16 down, 16 across), column by column or row by row.
  template <bool kTransposed, bool kRowByRow>
  __device__ __forceinline__ void load(int down, int across, uint32_t (&blocks)[4]) const {
    const int row = kRowByRow ? lane() % 8 + lane() / 16 * 8 : lane() % 16;
    const int chunk = kRowByRow ? lane() / 8 % 2 : lane() / 16;
    // In this form all but four addresses are a register and a constant.
    const uint32_t own =
        (address + row * kRowBytes + (chunk ^ lane() % 8) * 16) ^ (across % 4 * 32);
    load_blocks<kTransposed>(own + (down * 16 * kRowBytes + across / 4 * 128), blocks);
  }

  /// A multiple of 128.
  uint32_t address;
};

/// Adds the product of the 16 columns `left` and the square `right` to the n-th 16 columns of
/// `sum`.
template <class Half, int kRows, int kColumns>
__device__ __forceinline__ void add_square_product(Fragments<kRows, kColumns>& sum, int n,
                                                   const uint32_t (&left)[kRows / 16][4],
                                                   const uint32_t (&right)[4]) {
#pragma unroll
  for (int m = 0; m < kRows / 16; ++m) {
    multiply_add<Half>(sum.values[m][2 * n], left[m], right[0], right[1]);
    multiply_add<Half>(sum.values[m][2 * n + 1], left[m], right[2], right[3]);
  }
}

/// sum += a b', for the first kRows rows of `a` and the first kColumns rows of `b`.
template <class Half, int kRows, int kColumns, int kDepth>
__device__ __forceinline__ void add_row_products(Fragments<kRows, kColumns>& sum,
                                                 SharedRows<kDepth> a, SharedRows<kDepth> b) {
#pragma unroll
  for (int k = 0; k < kDepth / 16; ++k) {
    uint32_t left[kRows / 16][4];
#pragma unroll
    for (int m = 0; m < kRows / 16; ++m) a.template load<false, false>(m, k, left[m]);
#pragma unroll
    for (int n = 0; n < kColumns / 16; ++n) {
      uint32_t right[4];
      b.template load<false, true>(n, k, right);
      add_square_product<Half>(sum, n, left, right);
    }
  }
}

/// sum += a b, for `a` rounded to halves and the first kColumns columns of `b`.
template <class Half, int kRows, int kColumns, int kInner, int kDepth>
__device__ __forceinline__ void add_product(Fragments<kRows, kColumns>& sum,
                                            const Fragments<kRows, kInner>& a,
                                            SharedRows<kDepth> b) {
#pragma unroll
  for (int k = 0; k < kInner / 16; ++k) {
    uint32_t left[kRows / 16][4];
#pragma unroll
    for (int m = 0; m < kRows / 16; ++m) {
#pragma unroll
      for (int block = 0; block < 4; ++block) {
        const float(&values)[4] = a.values[m][2 * k + block / 2];
        left[m][block] = pair_of<Half>(values[block % 2 * 2], values[block % 2 * 2 + 1]);
      }
    }
#pragma unroll
    for (int n = 0; n < kColumns / 16; ++n) {
      uint32_t right[4];
      b.template load<true, false>(k, n, right);
      add_square_product<Half>(sum, n, left, right);
    }
  }
}

}  // namespace tessera::detail::cuda
