#pragma once

#include "tessera/tensor/cuda/attention_mask.h"
#include "tessera/tensor/cuda/launch.cuh"

namespace tessera::detail::cuda {

__device__ inline int64_t entry_of(const IndexList& indices, int64_t i) {
  return indices.list ? indices.list[i] : indices.first + i;
}

/// How much of a tile of scores the mask lets through. In doubt it is `some`.
enum class Coverage : uint8_t { none, some, all };

/// The positions of a tile's first and last query, and those of its first and last key.
struct TileBounds {
  int64_t earliest;
  int64_t latest;
  int64_t begin;
  int64_t end;
  /// Whether the tile has all the positions between them.
  bool is_consecutive;
};

/// The mask of one pair, by its local queries and keys.
struct PairMask {
  __device__ bool sees(int64_t query, int64_t key) const {
    const int64_t position = entry_of(mask.query_positions, query);
    const int64_t at = entry_of(mask.key_positions, key);
    if (mask.causal && (at > position || (mask.window > 0 && position - at >= mask.window)))
      return false;
    const int64_t row = batch * mask.all_keys;
    if (mask.documents && mask.documents[row + at] != mask.documents[row + position]) return false;
    return !mask.visible || mask.visible[row + at] != 0;
  }

  /// The global index of a weight, for dropout. `head` counts within the group.
  __device__ int64_t weight_index(int64_t query, int64_t head, int64_t key) const {
    const int64_t plane = entry_of(mask.batch_indices, batch) * mask.all_heads +
                          entry_of(mask.head_indices, key_head * mask.group + head);
    const int64_t row = entry_of(mask.query_positions, query) - (mask.all_keys - mask.all_queries);
    return (plane * mask.all_queries + row) * mask.all_keys + entry_of(mask.key_positions, key);
  }

  /// Both ranges include their last index.
  __device__ TileBounds bounds(int first_query, int last_query, int first_key, int last_key) const {
    TileBounds tile{
        entry_of(mask.query_positions, first_query), entry_of(mask.query_positions, last_query),
        entry_of(mask.key_positions, first_key), entry_of(mask.key_positions, last_key)};
    tile.is_consecutive = tile.latest - tile.earliest == last_query - first_query &&
                          tile.end - tile.begin == last_key - first_key;
    return tile;
  }

  __device__ Coverage coverage(const TileBounds& tile) const {
    bool all = true;
    if (mask.causal) {
      if (tile.begin > tile.latest || (mask.window > 0 && tile.earliest - tile.end >= mask.window))
        return Coverage::none;
      all =
          tile.end <= tile.earliest && (mask.window == 0 || tile.latest - tile.begin < mask.window);
    }
    return lesser(coverage_by_tokens(tile), all ? Coverage::all : Coverage::some);
  }

  /// What the documents and the padding alone let through.
  __device__ Coverage coverage_by_tokens(const TileBounds& tile) const {
    if (!mask.summaries) return Coverage::all;
    const MaskSummary keys = summary(tile.begin, tile.end);
    const MaskSummary queries = mask.documents ? summary(tile.earliest, tile.latest) : keys;
    if (!keys.any_visible || keys.highest_document < queries.lowest_document ||
        keys.lowest_document > queries.highest_document) {
      return Coverage::none;
    }
    const bool all = keys.all_visible && keys.lowest_document == queries.highest_document &&
                     keys.highest_document == queries.lowest_document;
    return all ? Coverage::all : Coverage::some;
  }

  /// Of at least the positions from `first` to `last`.
  __device__ MaskSummary summary(int64_t first, int64_t last) const {
    // Across a jump of the positions, as in a zigzag, anything may lie.
    if (last - first > 4 * kSummarizedKeys) return {INT64_MIN, INT64_MAX, true, false};
    const MaskSummary* row = mask.summaries + batch * ceil_div(mask.all_keys, kSummarizedKeys);
    MaskSummary total{INT64_MAX, INT64_MIN, false, true};
#pragma unroll 1
    for (int64_t i = first / kSummarizedKeys; i <= last / kSummarizedKeys; ++i) {
      total = {lesser(total.lowest_document, row[i].lowest_document),
               greater(total.highest_document, row[i].highest_document),
               total.any_visible || row[i].any_visible, total.all_visible && row[i].all_visible};
    }
    return total;
  }

  const GpuMask& mask;
  int batch;
  int key_head;
};

}  // namespace tessera::detail::cuda
