#pragma once

// Which tiles, and which of a lane's scores in a tile, the fused kernels must leave out.

#include "tessera/tensor/cuda/fused_tiles.cuh"

namespace tessera::detail::cuda {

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
    const int query = pair.query_of(row);
#pragma unroll 1
    for (int j = 0; j < (kKeysDown ? Scores::kOwnRows : Scores::kOwnColumns); ++j) {
      const int key = first_key + (kKeysDown ? Scores::row(j) : Scores::column(j));
      const int bit = kKeysDown ? j * Scores::kOwnColumns + i : i * Scores::kOwnColumns + j;
      if (key < pair.keys() && test(query, pair.head_in_group(row), key))
        found |= uint64_t{1} << bit;
    }
  }
  return found;
}

// Inlined, the functions that are marked so would take registers from the loop over all tiles.

/// Rows past the last need no mask: they are zeros, and nothing is stored for them.
__device__ __attribute__((noinline)) inline Coverage tile_coverage(FusedPair pair, int first_row,
                                                                   int rows, int first_key,
                                                                   int keys) {
  const Coverage found = pair.mask.coverage(pair.mask.bounds(
      pair.query_of(first_row), pair.query_of(lesser(first_row + rows, pair.in.rows) - 1),
      first_key, lesser(first_key + keys, pair.keys()) - 1));
  return found == Coverage::all && first_key + keys > pair.keys() ? Coverage::some : found;
}

/// `seen_scores` where only the positions matter, and rise by one from each query and each key to
/// the next. Each of the lane's rows then sees one range of columns. The first key lies `lead`
/// positions after the first query: with a lead of -2 and a window of 3, the tile's query 1 sees
/// its keys 1 to 3, and its key 3 is seen by the queries 1 to 3.
template <class Scores, bool kKeysDown>
__device__ __forceinline__ uint64_t scores_within_reach(const FusedPair& pair, int first_row,
                                                        int first_key, int64_t lead) {
  const GpuMask& mask = pair.in.mask;
  const int first_query = pair.query_of(first_row);
  const int64_t window = mask.window > 0 ? lesser(mask.window, mask.all_keys) : mask.all_keys;
  const auto in_tile = [](int64_t count) {
    return static_cast<int>(lesser<int64_t>(greater<int64_t>(count, 0), 4 * Scores::kOwnColumns));
  };
  // The lane's columns before the tile's n-th key, or with `kKeysDown` before its n-th query.
  const auto before = [&](int64_t n) {
    const int64_t row = (first_query + int64_t{in_tile(n)}) * pair.group() - first_row;
    return Scores::columns_before(in_tile(kKeysDown ? row : n));
  };
  uint64_t found = 0;
#pragma unroll
  for (int i = 0; i < Scores::kOwnRows; ++i) {
    const int own = Scores::row(i);
    const int64_t begin =
        kKeysDown ? lead + own : pair.query_of(first_row + own) - first_query - lead + 1 - window;
    uint64_t columns = Scores::columns_before(4 * Scores::kOwnColumns);
    if (mask.causal) columns = before(begin + window) & ~before(begin);
    if (!kKeysDown) columns &= before(pair.keys() - first_key);
    if (!kKeysDown || first_key + own < pair.keys()) found |= columns << (i * Scores::kOwnColumns);
  }
  return found;
}

template <class Scores, bool kKeysDown>
__device__ __attribute__((noinline)) uint64_t seen_scores(FusedPair pair, int first_row,
                                                          int first_key) {
  constexpr int kDown = 8 * Scores::kOwnRows;
  constexpr int kAcross = 4 * Scores::kOwnColumns;
  // A warp of a warpgroup may lie wholly past the end.
  if (first_row >= pair.in.rows || first_key >= pair.keys()) return 0;
  const TileBounds tile = pair.mask.bounds(
      pair.query_of(first_row),
      pair.query_of(lesser(first_row + (kKeysDown ? kAcross : kDown), pair.in.rows) - 1), first_key,
      lesser(first_key + (kKeysDown ? kDown : kAcross), pair.keys()) - 1);
  if (tile.is_consecutive && pair.mask.coverage_by_tokens(tile) == Coverage::all)
    return scores_within_reach<Scores, kKeysDown>(pair, first_row, first_key,
                                                  tile.begin - tile.earliest);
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

}  // namespace tessera::detail::cuda
