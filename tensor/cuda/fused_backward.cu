// The backward pass of fused attention. One kernel goes along rows of scores and sums the gradients
// of the queries, and another goes along columns for those of the keys and values. Both compute the
// weights again. That is seven products in place of five, but needs no atomics, so a run repeats.

#include "tessera/tensor/cuda/fused_tiles.cuh"

namespace tessera::detail::cuda {
namespace {

constexpr int kWarpRows = kBackwardRows / 4;

template <int kDepth>
struct BackwardTile {
  /// How many keys the queries' kernel takes at a time, and how many queries that of the keys does.
  static constexpr int kKeys = kDepth > 128 ? 16 : 64;
  static constexpr int kQueries = 4096 / kDepth;
  /// The registers hold so many columns of the keys' and values' gradients. Other blocks do the
  /// rest.
  static constexpr int kColumns = std::min(kDepth, 128);

  /// Two matrices of the block's own rows, and two stages of two of the other side.
  static constexpr int shared_bytes(int others) {
    return (2 * kBackwardRows + 4 * others) * 2 * kDepth;
  }
};

__device__ int backward_tiles(int rows) { return (rows + kBackwardRows - 1) / kBackwardRows; }

__device__ RowStatistic* statistics_of(const FusedBackward& a, const FusedPair& pair) {
  return a.statistics + (pair.mask.batch * a.in.mask.key_heads + pair.mask.key_head) *
                            backward_tiles(a.in.rows) * kBackwardRows;
}

/// A quad must call it together. A row past the last gets weights of zero.
template <class Half>
__device__ RowStatistic row_statistic(const FusedBackward& a, const FusedPair& pair, int row) {
  float sum = 0;
  float lse = kInfinity<float>;
  if (row < a.in.rows) {
    const auto* out = reinterpret_cast<const Pack<Half, 8>*>(pair.query_row(a.out, row));
    const auto* grad = reinterpret_cast<const Pack<Half, 8>*>(pair.query_row(a.grad, row));
#pragma unroll 1
    for (int chunk = lane() % 4; chunk < a.out.depth / 8; chunk += 4) {
      const Pack<Half, 8> left = out[chunk];
      const Pack<Half, 8> right = grad[chunk];
      for (int i = 0; i < 8; ++i)
        sum += static_cast<float>(left.values[i]) * static_cast<float>(right.values[i]);
    }
    lse = a.lse[pair.query_index(row)];
  }
  return {lse == -kInfinity<float> ? 0 : lse, quad_sum(sum)};
}

/// From the products q k' and grad v' to the weights that were kept and the scores' gradient, but
/// for the factors of dropout and the scale. `statistic(i, j)` is that of the element's query.
template <class Scores, class Statistic>
__device__ __forceinline__ void through_weights(const FusedOperands& in, bool needs_mask,
                                                uint64_t seen, uint64_t undropped,
                                                const Statistic& statistic, Scores& weights,
                                                Scores& slopes) {
  weights.for_each(
      [&](float& x, int i, int j) { x = fast_exp(scaled(x, in.scale) - statistic(i, j).lse); });
  if (needs_mask) weights.keep(seen, 0);
  if (in.mask.drops) slopes.keep(undropped, 0);
  const auto gain = static_cast<float>(in.mask.gain);
  slopes.for_each([&](float& x, int i, int j) {
    x = weights.at(i, j) * (x * gain - statistic(i, j).expected);
  });
  if (in.mask.drops) weights.keep(undropped, 0);
}

template <class Half, int kDepth>
__device__ __forceinline__ void sum_for_queries(const FusedBackward& a, const FusedPair& pair,
                                                int first_row) {
  constexpr int kKeys = BackwardTile<kDepth>::kKeys;
  using Scores = Fragments<kWarpRows, kKeys>;
  const SharedRows<kDepth> queries{shared_memory()};
  const SharedRows<kDepth> grads = queries.from_row(kBackwardRows);
  const auto keys = [&](int stage) { return grads.from_row(kBackwardRows + 2 * stage * kKeys); };
  const auto values = [&](int stage) { return keys(stage).from_row(kKeys); };
  const int own_row = first_row + warp() * kWarpRows;

  pair.fetch_queries<kBackwardRows>(queries, a.in.q, first_row);
  pair.fetch_queries<kBackwardRows>(grads, a.grad, first_row);
  RowStatistic statistics[Scores::kOwnRows];
#pragma unroll
  for (int i = 0; i < Scores::kOwnRows; ++i) {
    statistics[i] = row_statistic<Half>(a, pair, own_row + Scores::row(i));
    if (lane() % 4 == 0) statistics_of(a, pair)[own_row + Scores::row(i)] = statistics[i];
  }
  Fragments<kWarpRows, kDepth> sums;
  for_each_seen_tile<kKeys>(
      0, pair.keys(),
      [&](int key) { return tile_coverage(pair, first_row, kBackwardRows, key, kKeys); },
      [&](int key, int stage) {
        pair.fetch_keys<kKeys>(keys(stage), a.in.k, key);
        pair.fetch_keys<kKeys>(values(stage), a.in.v, key);
      },
      [&](int key, int stage, bool needs_mask) {
        if (own_row >= a.in.rows) return;
        const uint64_t seen = needs_mask ? seen_scores<Scores, false>(pair, own_row, key) : 0;
        const uint64_t undropped =
            a.in.mask.drops ? undropped_scores<Scores, false>(pair, own_row, key) : 0;
        Scores weights;
        Scores slopes;
        add_row_products<Half>(weights, queries.from_row(warp() * kWarpRows), keys(stage));
        add_row_products<Half>(slopes, grads.from_row(warp() * kWarpRows), values(stage));
        through_weights(
            a.in, needs_mask, seen, undropped, [&](int i, int) { return statistics[i]; }, weights,
            slopes);
        add_product<Half>(sums, slopes, keys(stage));
      });

#pragma unroll
  for (int i = 0; i < Scores::kOwnRows; ++i) {
    const int row = own_row + Scores::row(i);
    if (row < a.in.rows)
      store_row<Half>(sums, i, a.in.scale, a.grad_q, pair.query_row(a.grad_q, row), 0, a.adds);
  }
}

template <class Half, int kDepth>
__device__ __forceinline__ void sum_for_keys(const FusedBackward& a, const FusedPair& pair,
                                             int first_key, int first_column) {
  constexpr int kQueries = BackwardTile<kDepth>::kQueries;
  using Scores = Fragments<kWarpRows, kQueries>;
  const SharedRows<kDepth> keys{shared_memory()};
  const SharedRows<kDepth> values = keys.from_row(kBackwardRows);
  const auto queries = [&](int stage) {
    return values.from_row(kBackwardRows + 2 * stage * kQueries);
  };
  const auto grads = [&](int stage) { return queries(stage).from_row(kQueries); };
  const auto own_columns = [&](SharedRows<kDepth> x) {
    return SharedRows<kDepth>{x.address + 2 * first_column};
  };
  const int own_key = first_key + warp() * kWarpRows;

  pair.fetch_keys<kBackwardRows>(keys, a.in.k, first_key);
  pair.fetch_keys<kBackwardRows>(values, a.in.v, first_key);
  Fragments<kWarpRows, BackwardTile<kDepth>::kColumns> of_keys;
  Fragments<kWarpRows, BackwardTile<kDepth>::kColumns> of_values;
  for_each_seen_tile<kQueries>(
      0, a.in.rows,
      [&](int row) { return tile_coverage(pair, row, kQueries, first_key, kBackwardRows); },
      [&](int row, int stage) {
        pair.fetch_queries<kQueries>(queries(stage), a.in.q, row);
        pair.fetch_queries<kQueries>(grads(stage), a.grad, row);
      },
      [&](int row, int stage, bool needs_mask) {
        if (own_key >= pair.keys()) return;
        const uint64_t seen = needs_mask ? seen_scores<Scores, true>(pair, row, own_key) : 0;
        const uint64_t undropped =
            a.in.mask.drops ? undropped_scores<Scores, true>(pair, row, own_key) : 0;
        const RowStatistic* statistics = statistics_of(a, pair) + row;
        Scores weights;
        Scores slopes;
        add_row_products<Half>(weights, keys.from_row(warp() * kWarpRows), queries(stage));
        add_row_products<Half>(slopes, values.from_row(warp() * kWarpRows), grads(stage));
        through_weights(
            a.in, needs_mask, seen, undropped,
            [&](int, int j) { return statistics[Scores::column(j)]; }, weights, slopes);
        add_product<Half>(of_values, weights, own_columns(grads(stage)));
        add_product<Half>(of_keys, slopes, own_columns(queries(stage)));
      });

#pragma unroll
  for (int i = 0; i < Scores::kOwnRows; ++i) {
    const int key = own_key + Scores::row(i);
    if (key >= pair.keys()) continue;
    store_row<Half>(of_keys, i, a.in.scale, a.grad_k, pair.key_row(a.grad_k, key), first_column,
                    a.adds);
    store_row<Half>(of_values, i, static_cast<float>(a.in.mask.gain), a.grad_v,
                    pair.key_row(a.grad_v, key), first_column, a.adds);
  }
}

// Under a causal mask late queries and early keys have the most to do, so they start first.

template <class Half, int kDepth>
__global__ void __launch_bounds__(kFusedThreads)
    fused_queries_kernel(const __grid_constant__ FusedBackward a) {
  const int tiles = backward_tiles(a.in.rows);
  const auto block = static_cast<int>(blockIdx.x);
  sum_for_queries<Half, kDepth>(a, FusedPair(a.in, block / tiles),
                                (tiles - 1 - block % tiles) * kBackwardRows);
}

template <class Half, int kDepth>
__global__ void __launch_bounds__(kFusedThreads)
    fused_keys_kernel(const __grid_constant__ FusedBackward a) {
  constexpr int kColumns = BackwardTile<kDepth>::kColumns;
  constexpr int kSlices = kDepth / kColumns;
  const int tiles = backward_tiles(static_cast<int>(a.in.mask.keys));
  const auto block = static_cast<int>(blockIdx.x);
  sum_for_keys<Half, kDepth>(a, FusedPair(a.in, block / kSlices / tiles),
                             block / kSlices % tiles * kBackwardRows, block % kSlices * kColumns);
}

}  // namespace

void launch_fused(const FusedBackward& arguments, DType dtype, int depth) {
  const FusedOperands& in = arguments.in;
  const int64_t pairs = in.batch * in.mask.key_heads;
  with_fused_types(dtype, depth, [&]<class Half, int kDepth> {
    using Tile = BackwardTile<kDepth>;
    // The first leaves the statistics for the second.
    launch(fused_queries_kernel<Half, kDepth>,
           {pairs * ceil_div(in.rows, kBackwardRows), dim3(kFusedThreads),
            Tile::shared_bytes(Tile::kKeys)},
           arguments);
    launch(fused_keys_kernel<Half, kDepth>,
           {pairs * ceil_div(in.mask.keys, kBackwardRows) * (kDepth / Tile::kColumns),
            dim3(kFusedThreads), Tile::shared_bytes(Tile::kQueries)},
           arguments);
  });
}

}  // namespace tessera::detail::cuda
