#pragma once

#include <optional>
#include <string_view>

#include "tessera/dtensor/dtensor.h"

namespace tessera {

/// How queries meet the keys of other ranks, where the sequence is cut. The result is the same.
enum class AttentionMethod : uint8_t {
  /// The cheapest of the others by the cost model, within `max_gathered_bytes`.
  automatic,
  /// Blocks of keys and values visit the queries that see them, one at a time.
  ring,
  /// Every rank gathers all keys and values.
  all_gather,
  /// An all-to-all gives each rank the whole sequence of some heads, and another brings it back.
  ulysses,
  /// Where several mesh dims cut the sequence: Ulysses along the innermost, a ring along the rest.
  ulysses_in_ring,
  /// Keys and values stay; queries are gathered and partial results merged. It suits decoding.
  gather_queries,
};

/// "auto", "ring", "all_gather", ...
std::string_view to_string(AttentionMethod method);
AttentionMethod parse_attention_method(std::string_view name);

/// Query i stands at position i + keys - queries, so queries may follow a longer cache.
struct AttentionOptions {
  /// A query sees the keys up to its position.
  bool causal = false;
  /// With `causal`: only the last so many of those.
  std::optional<int64_t> window = {};
  /// [batch, keys] integer ids: a query sees only the keys with the id at its own position.
  DTensor documents = {};
  /// [batch, keys] bool: true for the keys that may be seen.
  DTensor key_mask = {};
  /// By default 1 / sqrt(depth).
  std::optional<double> scale = {};
  /// The weights dropped are those that `dropout` would drop of [batch, heads, queries, keys].
  double dropout = 0;
  AttentionMethod method = AttentionMethod::automatic;
  /// The automatic choice gathers no more than this on a rank.
  int64_t max_gathered_bytes = int64_t{64} << 20;
  /// Floating, and broadcasts to [batch, heads, queries, keys]. It is added to the scores, and has
  /// a gradient. Cut its queries like those of `q`, and a rank holds only its rows.
  DTensor bias = {};
  /// Bool, and broadcasts likewise: true where a query may see a key.
  DTensor mask = {};
  /// [heads]: a score loses its head's slope times the distance from the query to the key. They
  /// have no gradient.
  DTensor alibi_slopes = {};
  /// A scaled score s becomes softcap * tanh(s / softcap), before the bias and the slopes.
  std::optional<double> softcap = {};
  /// [heads]: one more score in each softmax, which has no value. They have a gradient.
  DTensor sinks = {};
};

/// softmax(q k^T * scale + bias) v, in tiles, without the whole score matrix.
///
/// `q` is [batch, heads, queries, depth], `k` is [batch, key heads, keys, depth], and `v` is like
/// `k` with any depth. Consecutive heads share a key head. Any layouts will do, and the result's
/// sequence is cut like that of `q`. A query that sees nothing gives zeros and no gradient.
DTensor attention(const DTensor& q, const DTensor& k, const DTensor& v,
                  const AttentionOptions& options = {});

}  // namespace tessera
