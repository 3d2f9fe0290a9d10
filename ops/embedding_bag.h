#pragma once

#include <optional>

#include "tessera/ops/arguments.h"

namespace tessera {

enum class EmbeddingBagMode : uint8_t { sum, mean, max };

struct EmbeddingBagOptions {
  EmbeddingBagMode mode = EmbeddingBagMode::mean;
  /// A factor for each index, in the mode `sum`.
  DTensor per_sample_weights = {};
  /// The offsets have one more element, the number of indices.
  bool include_last_offset = false;
  /// An index that counts as absent.
  std::optional<int64_t> padding_idx = {};
  /// As for `embedding`, and not in the mode `max`.
  bool sparse = false;
};

/// A row for each bag of indices: the sum, mean or maximum of those rows of `weight`, or zeros for
/// an empty bag. The rows themselves are never written out. From a table that is cut by rows, a sum
/// is a Partial.
///
/// Bag b is the indices from `offsets[b]` up to the next offset. Offsets ascend from 0.
DTensor embedding_bag(const DTensor& indices, const DTensor& weight, const DTensor& offsets,
                      const EmbeddingBagOptions& options = {});
/// Each row of `indices` is a bag.
DTensor embedding_bag(const DTensor& indices, const DTensor& weight,
                      const EmbeddingBagOptions& options = {});

}  // namespace tessera
