#pragma once

#include "tessera/tensor/cuda/attention_changes.cuh"
#include "tessera/tensor/cuda/tiled_attention.h"

namespace tessera::detail::cuda {

/// A tile as its kernels see it.
struct TileRows {
  TileRows(const GpuMask& whole, const AttentionTile& part, const Tensor& scores)
      : mask(whole),
        tile(part),
        in_pair(scores.shape()[1]),
        count(scores.shape()[0] * in_pair),
        width(scores.shape()[2]),
        leading(scores.strides()[1]) {}

  GpuMask mask;
  AttentionTile tile;
  int64_t in_pair;
  int64_t count;
  int64_t width;
  int64_t leading;
};

/// One query of one head, against the keys of a tile.
class QueryRow {
 public:
  __device__ QueryRow(const TileRows& rows, int64_t row)
      : pair_{rows.mask}, first_key_(rows.tile.keys.begin), kept_(rows.mask.kept) {
    const GpuMask& mask = rows.mask;
    const int64_t pair = rows.tile.pairs.begin + row / rows.in_pair;
    const int64_t within = rows.tile.queries.begin * mask.group + row % rows.in_pair;
    pair_.batch = static_cast<int>(pair / mask.key_heads);
    pair_.key_head = static_cast<int>(pair % mask.key_heads);
    number_ = pair * mask.queries * mask.group + within;
    query_ = within / mask.group;
    head_ = within % mask.group;
  }

  /// Among the rows of the whole problem.
  __device__ int64_t number() const { return number_; }

  __device__ bool sees(int64_t column) const { return pair_.sees(query_, first_key_ + column); }

  template <class T>
  __device__ RowChanges<T> changes() const {
    return {pair_, query_, head_};
  }

  /// Zero for a dropped weight, and else 1 / (1 - p).
  template <class T>
  __device__ T dropout_factor(int64_t column) {
    if (!pair_.mask.drops) return 1;
    const bool is_kept = kept_.happens(pair_.weight_index(query_, head_, first_key_ + column));
    return is_kept ? static_cast<T>(pair_.mask.gain) : T(0);
  }

 private:
  PairMask pair_;
  int64_t first_key_;
  Draw kept_;
  int64_t number_;
  int64_t query_;
  int64_t head_;
};

}  // namespace tessera::detail::cuda
