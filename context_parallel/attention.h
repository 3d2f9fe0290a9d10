#pragma once

#include <optional>

#include "tessera/dtensor/dtensor.h"

namespace tessera {

struct AttentionOptions {
  /// Query i stands at position i + keys - queries, and sees the keys up to there.
  bool causal = false;
  /// By default 1 / sqrt(depth).
  std::optional<double> scale = {};
};

/// softmax(q k^T * scale) v, in tiles, without the whole score matrix.
///
/// `q` is [batch, heads, queries, depth], `k` is [batch, key heads, keys, depth], and `v` is like
/// `k` with any depth. Consecutive heads share a key head. Batch, heads and queries may stay cut;
/// keys that are cut are gathered. A query that sees nothing gives zeros.
DTensor attention(const DTensor& q, const DTensor& k, const DTensor& v,
                  const AttentionOptions& options = {});

}  // namespace tessera
