#pragma once

// Matrices in a warp's registers, and matrices of halves in shared memory. Every loop over
// fragments is unrolled, or they could not stay in registers.

#include "tessera/tensor/cuda/launch.cuh"
#include "tessera/tensor/cuda/tensor_cores.cuh"

namespace tessera::detail::cuda {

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

  /// A bit for each of the lane's columns that lies before `end`, which is at most kColumns.
  __device__ __forceinline__ static uint64_t columns_before(int end) {
    const int past_first = greater(end - column(0), 0);
    return (uint64_t{1} << (past_first / 8 * 2 + lesser(past_first % 8, 2))) - 1;
  }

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

/// Fragments rounded to halves, as the left operand of a product: for each 16 columns and each 16
/// rows, the blocks that `multiply_add` takes.
template <class Half, int kRows, int kColumns>
struct HalfFragments {
  __device__ __forceinline__ explicit HalfFragments(const Fragments<kRows, kColumns>& x) {
#pragma unroll
    for (int k = 0; k < kColumns / 16; ++k) {
#pragma unroll
      for (int m = 0; m < kRows / 16; ++m) {
#pragma unroll
        for (int block = 0; block < 4; ++block) {
          const float(&values)[4] = x.values[m][2 * k + block / 2];
          blocks[k][m][block] = pair_of<Half>(values[block % 2 * 2], values[block % 2 * 2 + 1]);
        }
      }
    }
  }

  uint32_t blocks[kColumns / 16][kRows / 16][4];
};

/// Rows of `kDepth` halves in shared memory, in the layout that PTX calls 128-byte swizzling. Each
/// eight rows are cut into *panels* of 64 columns. Within a panel, the 16-byte chunk c of row r
/// lies at place c ^ r of that row, so that a column of chunks is spread over all banks.
template <int kDepth>
struct SharedRows {
  static constexpr int kRowBytes = 2 * kDepth;
  static constexpr int kPanelBytes = 1024;

  /// These take a multiple of 8 and of 64.
  __device__ __forceinline__ SharedRows from_row(int row) const {
    return {address + row * kRowBytes};
  }
  __device__ __forceinline__ SharedRows from_column(int column) const {
    return {address + column / 64 * kPanelBytes};
  }

  __device__ __forceinline__ uint32_t address_of(unsigned row, unsigned chunk) const {
    return address + row / 8 * 8 * kRowBytes + chunk / 8 * kPanelBytes + row % 8 * 128 +
           (chunk ^ row) % 8 * 16;
  }

  __device__ __forceinline__ static int first_fetched_row() {
    return static_cast<int>(threadIdx.x / (kDepth / 8));
  }

  /// The block's `kThreads` start to copy `kRows` rows. Those from `count` on, and the columns from
  /// `depth` on, become zeros. `source(n)` is the row that lies n after `first_fetched_row`.
  template <int kRows, int kThreads, class Source>
  __device__ __forceinline__ void fetch(int count, int depth, const Source& source) const {
    constexpr int kChunks = kDepth / 8;
    constexpr int kStep = kThreads / kChunks;
    static_assert(kRows % kStep == 0);
    const auto chunk = static_cast<int>(threadIdx.x % kChunks);
    const int rows_left = chunk * 8 < depth ? count - first_fetched_row() : 0;
#pragma unroll
    for (int later = 0; later < kRows; later += kStep) {
      copy_async(address_of(first_fetched_row() + later % 8, chunk) + later / 8 * 8 * kRowBytes,
                 source(later) + chunk * 16, later < rows_left);
    }
  }

  /// The blocks of the 16 x 16 square at (16 down, 16 across), column by column or row by row.
  template <bool kTransposed, bool kRowByRow>
  __device__ __forceinline__ void load(int down, int across, uint32_t (&blocks)[4]) const {
    const int row = kRowByRow ? lane() % 8 + lane() / 16 * 8 : lane() % 16;
    const int chunk = kRowByRow ? lane() / 8 % 2 : lane() / 16;
    // In this form all but four addresses are a register and a constant.
    const uint32_t own = address_of(row, chunk) ^ (across % 4 * 32);
    load_blocks<kTransposed>(own + (down * 16 * kRowBytes + across / 4 * kPanelBytes), blocks);
  }

  /// How a warpgroup's product is told of the matrix from that square on. In units of 16 bytes: its
  /// address, the step to the next panel, and that to the next eight rows; and then the swizzling.
  __device__ __forceinline__ uint64_t descriptor(int down, int across) const {
    const uint32_t offset = down * 16 * kRowBytes + across / 4 * kPanelBytes + across % 4 * 32;
    const uint32_t low = address % (1 << 18) / 16 + (offset / 16 | kPanelBytes / 16 << 16);
    return low | uint64_t{8 * kRowBytes / 16} << 32 | uint64_t{1} << 62;
  }

  /// A multiple of `kPanelBytes`.
  uint32_t address;
};

}  // namespace tessera::detail::cuda
