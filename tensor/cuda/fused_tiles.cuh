#pragma once

// What the fused attention kernels share. A block keeps some rows of a pair in shared memory, and
// goes through the tiles of the other side that the mask does not hide.

#include <numbers>

#include "tessera/tensor/cuda/attention_mask.cuh"
#include "tessera/tensor/cuda/elements.cuh"
#include "tessera/tensor/cuda/fragments.cuh"
#include "tessera/tensor/cuda/fused_attention.h"

namespace tessera::detail::cuda {

/// Both passes must round a score alike, or a huge one would not cancel against the log-sum-exp.
/// So the compiler may not fuse this product with the next step.
__device__ __forceinline__ float scaled(float product, float scale) {
  return __fmul_rn(product, scale);
}

__device__ __forceinline__ float fast_exp(float x) {
  return fast_exp2(x * std::numbers::log2e_v<float>);
}

/// The calling block's pair.
struct FusedPair {
  __device__ FusedPair(const FusedOperands& operands, int pair)
      : in(operands),
        mask{operands.mask, pair / static_cast<int>(operands.mask.key_heads),
             pair % static_cast<int>(operands.mask.key_heads)} {}

  __device__ int group() const { return static_cast<int>(in.mask.group); }
  __device__ int keys() const { return static_cast<int>(in.mask.keys); }

  __device__ std::byte* key_row(const HeadRows& x, int key) const {
    return x.data + mask.batch * x.strides[0] + mask.key_head * x.strides[1] + key * x.strides[2];
  }

  /// `part` counts whole batches.
  __device__ std::byte* query_row(const HeadRows& x, int row, int part = 0) const {
    return x.data + (part * in.batch + mask.batch) * x.strides[0] + head_of(row) * x.strides[1] +
           row / group() * x.strides[2];
  }

  /// In a contiguous [parts, batch, heads, queries].
  __device__ int64_t query_index(int row, int part = 0) const {
    const int64_t heads = in.mask.key_heads * in.mask.group;
    return ((part * in.batch + mask.batch) * heads + head_of(row)) * in.mask.queries +
           row / group();
  }

  template <int kRows, int kDepth>
  __device__ __forceinline__ void fetch_keys(SharedRows<kDepth> to, const HeadRows& x,
                                             int first) const {
    const std::byte* start = key_row(x, first);
    to.template fetch<kRows>(keys() - first, x.depth,
                             [&](int i) { return start + i * x.strides[2]; });
  }

  template <int kRows, int kDepth>
  __device__ __forceinline__ void fetch_queries(SharedRows<kDepth> to, const HeadRows& x,
                                                int first) const {
    to.template fetch<kRows>(in.rows - first, x.depth,
                             [&](int i) { return query_row(x, first + i); });
  }

  const FusedOperands& in;
  PairMask mask;

 private:
  __device__ int head_of(int row) const { return mask.key_head * group() + row % group(); }
};

/// For `Fragments::keep`: the lane's scores for which `test(query, head, key)` holds. With
/// `kKeysDown`, the fragments have a row for each key.
template <class Scores, bool kKeysDown, class Test>
__device__ __forceinline__ uint64_t scores_where(const FusedPair& pair, int first_row,
                                                 int first_key, const Test& test) {
  uint64_t found = 0;
#pragma unroll 1
  for (int i = 0; i < (kKeysDown ? Scores::kOwnColumns : Scores::kOwnRows); ++i) {
    const int row = first_row + (kKeysDown ? Scores::column(i) : Scores::row(i));
    if (row >= pair.in.rows) break;
    const int query = row / pair.group();
#pragma unroll 1
    for (int j = 0; j < (kKeysDown ? Scores::kOwnRows : Scores::kOwnColumns); ++j) {
      const int key = first_key + (kKeysDown ? Scores::row(j) : Scores::column(j));
      const int bit = kKeysDown ? j * Scores::kOwnColumns + i : i * Scores::kOwnColumns + j;
      if (key < pair.keys() && test(query, row - query * pair.group(), key))
        found |= uint64_t{1} << bit;
    }
  }
  return found;
}

// Inlined, the next three would take registers from the loop over all tiles.

/// Rows past the last need no mask: they are zeros, and nothing is stored for them.
__device__ __attribute__((noinline)) inline Coverage tile_coverage(FusedPair pair, int first_row,
                                                                   int rows, int first_key,
                                                                   int keys) {
  const Coverage found = pair.mask.coverage(
      first_row / pair.group(), (lesser(first_row + rows, pair.in.rows) - 1) / pair.group(),
      first_key, lesser(first_key + keys, pair.keys()) - 1);
  return found == Coverage::all && first_key + keys > pair.keys() ? Coverage::some : found;
}

template <class Scores, bool kKeysDown>
__device__ __attribute__((noinline)) uint64_t seen_scores(FusedPair pair, int first_row,
                                                          int first_key) {
  return scores_where<Scores, kKeysDown>(
      pair, first_row, first_key,
      [&](int query, int /*head*/, int key) { return pair.mask.sees(query, key); });
}

template <class Scores, bool kKeysDown>
__device__ __attribute__((noinline)) uint64_t undropped_scores(FusedPair pair, int first_row,
                                                               int first_key) {
  Draw kept = pair.in.mask.kept;
  return scores_where<Scores, kKeysDown>(
      pair, first_row, first_key, [&](int query, int head, int key) {
        return kept.happens(pair.mask.weight_index(query, head, key));
      });
}

/// Which of the lane's scores in a tile are seen, if some are not, and which escape dropout.
template <class Scores, bool kKeysDown>
struct TileMask {
  __device__ __forceinline__ TileMask(const FusedPair& pair, int row, int key, bool needs_mask)
      : hides(needs_mask),
        drops(pair.in.mask.drops),
        seen(hides ? seen_scores<Scores, kKeysDown>(pair, row, key) : 0),
        undropped(drops ? undropped_scores<Scores, kKeysDown>(pair, row, key) : 0) {}

  __device__ __forceinline__ void hide(Scores& x, float filler) const {
    if (hides) x.keep(seen, filler);
  }
  __device__ __forceinline__ void drop(Scores& x) const {
    if (drops) x.keep(undropped, 0);
  }

  bool hides;
  bool drops;
  uint64_t seen;
  uint64_t undropped;
};

/// Goes through the tiles that start at `begin`, `begin + kStep` and so on below `end`, but for
/// those that `coverage(first)` hides. `fetch(first, stage)` starts to copy a tile into one of two
/// stages while `compute(first, stage, needs_mask)` works on the other. The whole block must call
/// it.
template <int kStep, class Cover, class Fetch, class Compute>
__device__ __forceinline__ void for_each_seen_tile(int begin, int end, const Cover& coverage,
                                                   const Fetch& fetch, const Compute& compute) {
  // Each lane judges one of the next 32 tiles, and a bit stands for each that is still to come.
  int judged_from = begin - kWarp * kStep;
  unsigned seen = 0;
  unsigned partly_seen = 0;
  int current = -1;
  bool needs_mask = false;
#pragma unroll 1
  for (int stage = 1;; stage ^= 1) {
#pragma unroll 1
    while (seen == 0 && judged_from + kWarp * kStep < end) {
      judged_from += kWarp * kStep;
      const int own = judged_from + lane() * kStep;
      const Coverage found = own < end ? coverage(own) : Coverage::none;
      seen = __ballot_sync(0xffffffffU, found != Coverage::none);
      partly_seen = __ballot_sync(0xffffffffU, found == Coverage::some);
    }
    const int place = __ffs(static_cast<int>(seen)) - 1;
    const int next = seen == 0 ? -1 : judged_from + place * kStep;
    wait_for_copies();
    __syncthreads();
    if (next >= 0) fetch(next, stage ^ 1);
    if (current >= 0) compute(current, stage, needs_mask);
    if (next < 0) break;
    current = next;
    needs_mask = (partly_seen >> place & 1) != 0;
    seen &= seen - 1;
  }
}

/// That loop for the keys from `begin` to `end` that `kRows` rows see. Their two stages of keys and
/// values lie at `stages`. It calls `compute(first key, keys, values, needs_mask)`.
template <int kRows, int kKeys, int kDepth, class Compute>
__device__ __forceinline__ void for_each_seen_key_tile(const FusedPair& pair, int first_row,
                                                       int begin, int end,
                                                       SharedRows<kDepth> stages,
                                                       const Compute& compute) {
  const auto keys = [&](int stage) { return stages.from_row(2 * stage * kKeys); };
  const auto values = [&](int stage) { return keys(stage).from_row(kKeys); };
  for_each_seen_tile<kKeys>(
      begin, end, [&](int key) { return tile_coverage(pair, first_row, kRows, key, kKeys); },
      [&](int key, int stage) {
        pair.fetch_keys<kKeys>(keys(stage), pair.in.k, key);
        pair.fetch_keys<kKeys>(values(stage), pair.in.v, key);
      },
      [&](int key, int stage, bool needs_mask) {
        compute(key, keys(stage), values(stage), needs_mask);
      });
}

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

/// Calls `body.template operator()<Half, kDepth>()` for those two.
template <class Body>
void with_fused_types(DType dtype, int depth, const Body& body) {
  const auto with_depth = [&]<class Half>(Half /*type*/) {
    if (depth == 64) return body.template operator()<Half, 64>();
    return depth == 128 ? body.template operator()<Half, 128>()
                        : body.template operator()<Half, 256>();
  };
  dtype == DType::float16 ? with_depth(__half()) : with_depth(__nv_bfloat16());
}

}  // namespace tessera::detail::cuda
