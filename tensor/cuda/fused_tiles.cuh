#pragma once

// What the fused attention kernels share. A block keeps some rows of a pair in shared memory, and
// goes through the tiles of the other side that the mask does not hide.

#include <numbers>
#include <tuple>

#include "tessera/tensor/cuda/attention_mask.cuh"
#include "tessera/tensor/cuda/elements.cuh"
#include "tessera/tensor/cuda/fused_attention.h"
#include "tessera/tensor/cuda/tile_products.cuh"

namespace tessera::detail::cuda {

/// Both passes must round a score alike, or a huge one would not cancel against the log-sum-exp.
/// So the compiler may not fuse this product with the next step.
__device__ __forceinline__ float scaled(float product, float scale) {
  return __fmul_rn(product, scale);
}

__device__ __forceinline__ float fast_exp(float x) {
  return fast_exp2(x * std::numbers::log2e_v<float>);
}

/// How a kernel cuts its work: a block has `kWarps` with `kWarpRows` of its own rows each, and
/// takes `kOthers` rows of the other side at a time. `kBlocks` must fit on a multiprocessor.
template <bool kUsesWarpgroups, int kWarps, int kRowsOfWarp, int kRowsOfOthers, int kBlocksAtOnce>
struct Tiling {
  static constexpr bool kByWarpgroups = kUsesWarpgroups;
  static constexpr int kThreads = kWarps * kWarp;
  static constexpr int kWarpRows = kRowsOfWarp;
  static constexpr int kRows = kWarps * kWarpRows;
  static constexpr int kOthers = kRowsOfOthers;
  static constexpr int kBlocks = kBlocksAtOnce;

  using Scores = Fragments<kWarpRows, kOthers>;
  template <class Half>
  using Halves = HalfFragments<Half, kWarpRows, kOthers>;
  template <class Half>
  using Products = TileProducts<Half, kWarpRows, kByWarpgroups>;

  /// For `own` matrices of the block's rows, and two stages of two of the other side.
  static constexpr int shared_bytes(int own, int depth) {
    return (own * kRows + 4 * kOthers) * 2 * depth;
  }
};

/// Of three tilings, the one for a depth of 64, 128 or 256.
template <int kDepth, class... Tilings>
using ByDepth = std::tuple_element_t<kDepth / 128, std::tuple<Tilings...>>;

/// The calling block's pair.
struct FusedPair {
  __device__ FusedPair(const FusedOperands& operands, int pair)
      : in(operands),
        mask{operands.mask, pair / static_cast<int>(operands.mask.key_heads),
             pair % static_cast<int>(operands.mask.key_heads)} {}

  __device__ int group() const { return static_cast<int>(in.mask.group); }
  __device__ int query_of(int row) const { return in.by_group.quotient(row); }
  __device__ int head_in_group(int row) const { return row - query_of(row) * group(); }
  __device__ int keys() const { return static_cast<int>(in.mask.keys); }

  __device__ std::byte* key_row(const HeadRows& x, int key) const {
    return row_at(x, mask.batch, mask.key_head, key);
  }

  /// `part` counts whole batches.
  __device__ std::byte* query_row(const HeadRows& x, int row, int part = 0) const {
    return row_at(x, part * in.batch + mask.batch, head_of(row), query_of(row));
  }

  /// In a contiguous [parts, batch, heads, queries].
  __device__ int64_t query_index(int row, int part = 0) const {
    const int64_t heads = in.mask.key_heads * in.mask.group;
    return ((part * in.batch + mask.batch) * heads + head_of(row)) * in.mask.queries +
           query_of(row);
  }

  template <int kRows, int kThreads, int kDepth>
  __device__ __forceinline__ void fetch_keys(SharedRows<kDepth> to, const HeadRows& x,
                                             int first) const {
    const std::byte* start = key_row(x, first + SharedRows<kDepth>::first_fetched_row());
    to.template fetch<kRows, kThreads>(keys() - first, x.depth, [&](int later) {
      return start + int64_t{x.row_stride} * (later * 16);
    });
  }

  template <int kRows, int kThreads, int kDepth>
  __device__ __forceinline__ void fetch_queries(SharedRows<kDepth> to, const HeadRows& x,
                                                int first) const {
    const int own = first + SharedRows<kDepth>::first_fetched_row();
    to.template fetch<kRows, kThreads>(in.rows - first, x.depth,
                                       [&](int later) { return query_row(x, own + later); });
  }

  const FusedOperands& in;
  PairMask mask;

 private:
  __device__ static std::byte* row_at(const HeadRows& x, int batch, int head, int row) {
    return x.data + 16 * (batch * x.batch_stride + int64_t{head} * x.head_stride +
                          int64_t{row} * x.row_stride);
  }

  __device__ int head_of(int row) const { return mask.key_head * group() + head_in_group(row); }
};

/// Writes or adds `factor` times the lane's i-th row to `row` of `to`, from column `first` on.
template <class Half, class Sums>
__device__ __forceinline__ void store_row(Sums& sums, int i, float factor, const HeadRows& to,
                                          std::byte* row, int first, bool adds) {
  if (to.is_wide) {
#pragma unroll
    for (int j = 0; j < Sums::kOwnColumns; j += 2) {
      if (first + j * 4 >= to.depth) continue;
      auto& pair = *reinterpret_cast<float2*>(row + 4 * (first + Sums::column(j)));
      const float2 before = adds ? pair : float2{0, 0};
      pair = {before.x + factor * sums.at(i, j), before.y + factor * sums.at(i, j + 1)};
    }
    return;
  }
#pragma unroll
  for (int j = 0; j < Sums::kOwnColumns; j += 2) {
    if (first + j * 4 >= to.depth) continue;
    *reinterpret_cast<uint32_t*>(row + 2 * (first + Sums::column(j))) =
        pair_of<Half>(factor * sums.at(i, j), factor * sums.at(i, j + 1));
  }
}

/// Calls `body.template operator()<Half, kDepth, kByWarpgroups>()` for those two and the GPU.
template <class Body>
void with_fused_types(DType dtype, int depth, const Body& body) {
  const auto with_depth = [&]<class Half, bool kByWarpgroups> {
    if (depth == 64) return body.template operator()<Half, 64, kByWarpgroups>();
    return depth == 128 ? body.template operator()<Half, 128, kByWarpgroups>()
                        : body.template operator()<Half, 256, kByWarpgroups>();
  };
  const auto with_half = [&]<class Half>(Half /*type*/) {
    multiplies_by_warpgroups() ? with_depth.template operator()<Half, true>()
                               : with_depth.template operator()<Half, false>();
  };
  dtype == DType::float16 ? with_half(__half()) : with_half(__nv_bfloat16());
}

}  // namespace tessera::detail::cuda
