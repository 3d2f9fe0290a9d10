#pragma once

#include "tessera/tensor/cuda/attention_mask.h"
#include "tessera/tensor/cuda/launch.cuh"

namespace tessera::detail::cuda {

__device__ inline int64_t entry_of(const IndexList& indices, int64_t i) {
  return indices.list ? indices.list[i] : indices.first + i;
}

/// How much of a tile of scores the mask lets through. In doubt it is `some`.
enum class Coverage : uint8_t { none, some, all };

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
  __device__ Coverage coverage(int first_query, int last_query, int first_key, int last_key) const {
    const int64_t earliest = entry_of(mask.query_positions, first_query);
    const int64_t latest = entry_of(mask.query_positions, last_query);
    const int64_t begin = entry_of(mask.key_positions, first_key);
    const int64_t end = entry_of(mask.key_positions, last_key);
    bool all = true;
    if (mask.causal) {
      if (begin > latest || (mask.window > 0 && earliest - end >= mask.window))
        return Coverage::none;
      all = end <= earliest && (mask.window == 0 || latest - begin < mask.window);
    }
    if (!mask.summaries) return all ? Coverage::all : Coverage::some;
    const MaskSummary keys = summary(begin, end);
    const MaskSummary queries = mask.documents ? summary(earliest, latest) : keys;
    if (!keys.any_visible || keys.highest_document < queries.lowest_document ||
        keys.lowest_document > queries.highest_document) {
      return Coverage::none;
    }
    all = all && keys.all_visible && keys.lowest_document == queries.highest_document &&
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
