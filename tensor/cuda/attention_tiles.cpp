#include "tessera/tensor/cuda/attention.h"
#include "tessera/tensor/detail/attention_reach.h"

namespace tessera::detail::cuda {
namespace {

/// Without the keys at its ends that documents or padding hide in all its batch rows.
AttentionTile trimmed(const AttentionProblem& problem, AttentionTile tile) {
  const int64_t key_heads = problem.k.shape()[1];
  Run seen{tile.keys.end, tile.keys.begin};
  for (int64_t row = tile.pairs.begin / key_heads; row * key_heads < tile.pairs.end; ++row) {
    const Run keys = RowReach(problem, row).trim(tile.queries, tile.keys);
    if (keys.size() > 0) seen = {std::min(seen.begin, keys.begin), std::max(seen.end, keys.end)};
  }
  // Tensor cores want rows that start and end at multiples of 16 bytes.
  if (seen.size() > 0) {
    seen = {std::max(tile.keys.begin, seen.begin / 8 * 8),
            std::min(tile.keys.end, ceil_div(seen.end, 8) * 8)};
  }
  tile.keys = seen;
  return tile;
}

}  // namespace

std::vector<AttentionTile> tiles_of(const AttentionProblem& problem,
                                    const AttentionTiling& tiling) {
  const Shape& k = problem.k.shape();
  const int64_t pairs = k[0] * k[1];
  const RowReach any_row(problem, 0);
  std::vector<AttentionTile> all;
  for (const Run queries : query_tiles(problem.query_positions, tiling.queries, tiling.queries)) {
    const Run reach{any_row.reach(queries.begin).begin, any_row.reach(queries.end - 1).end};
    if (reach.size() <= 0) continue;
    const int64_t rows = queries.size() * (problem.q.shape()[1] / k[1]);
    const int64_t most_keys =
        std::min(reach.size(), std::max(tiling.keys, tiling.scores / (rows * pairs) / 8 * 8));
    const int64_t most_pairs = std::max<int64_t>(1, tiling.scores / (rows * most_keys));
    for (int64_t pair = 0; pair < pairs; pair += most_pairs) {
      for (int64_t key = reach.begin; key < reach.end; key += most_keys) {
        const AttentionTile tile = trimmed(problem, {{pair, std::min(pair + most_pairs, pairs)},
                                                     queries,
                                                     {key, std::min(key + most_keys, reach.end)}});
        if (tile.keys.size() > 0) all.push_back(tile);
      }
    }
  }
  return all;
}

}  // namespace tessera::detail::cuda
