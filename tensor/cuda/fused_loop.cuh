#pragma once

// The loop of the fused kernels over the tiles of the other side. While a block works on one tile,
// the next one is copied into the other of two *stages* of shared memory.

#include "tessera/tensor/cuda/fused_masks.cuh"

namespace tessera::detail::cuda {

/// Goes through the tiles that start at `begin`, `begin + Tile::kOthers` and so on below `end`, but
/// for those that `coverage(first)` hides. `fetch(first, stage)` starts to copy one.
/// `compute(first, stage, needs_mask, fetch_next)` must call `fetch_next()` once, and is left out
/// by warps that are `idle`. The whole block must call it.
template <class Tile, class Cover, class Fetch, class Compute>
__device__ __forceinline__ void for_each_seen_tile(int begin, int end, bool idle,
                                                   const Cover& coverage, const Fetch& fetch,
                                                   const Compute& compute) {
  constexpr int kStep = Tile::kOthers;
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
    if constexpr (Tile::kByWarpgroups) publish_copies();
    __syncthreads();
    const auto fetch_next = [&] {
      if (next >= 0) fetch(next, stage ^ 1);
    };
    if constexpr (Tile::kByWarpgroups) {
      // The tensor cores get their first product before the threads work out addresses.
      current < 0 || idle ? fetch_next() : compute(current, stage, needs_mask, fetch_next);
    } else {
      fetch_next();
      if (current >= 0 && !idle) compute(current, stage, needs_mask, [] {});
    }
    if (next < 0) break;
    current = next;
    needs_mask = (partly_seen >> place & 1) != 0;
    seen &= seen - 1;
  }
}

/// That loop for the keys from `begin` to `end` that the block's rows see. Their two stages of keys
/// and values lie at `stages`. It calls `compute(first key, keys, values, needs_mask, fetch_next)`.
template <class Tile, int kDepth, class Compute>
__device__ __forceinline__ void for_each_seen_key_tile(const FusedPair& pair, int first_row,
                                                       int begin, int end, bool idle,
                                                       SharedRows<kDepth> stages,
                                                       const Compute& compute) {
  constexpr int kKeys = Tile::kOthers;
  const auto keys = [&](int stage) { return stages.from_row(2 * stage * kKeys); };
  const auto values = [&](int stage) { return keys(stage).from_row(kKeys); };
  for_each_seen_tile<Tile>(
      begin, end, idle,
      [&](int key) { return tile_coverage(pair, first_row, Tile::kRows, key, kKeys); },
      [&](int key, int stage) {
        pair.fetch_keys<kKeys, Tile::kThreads>(keys(stage), pair.in.k, key);
        pair.fetch_keys<kKeys, Tile::kThreads>(values(stage), pair.in.v, key);
      },
      [&](int key, int stage, bool needs_mask, const auto& fetch_next) {
        compute(key, keys(stage), values(stage), needs_mask, fetch_next);
      });
}

}  // namespace tessera::detail::cuda
