// The backward pass of fused attention. One kernel goes along rows of scores and sums the gradients
// of the queries, and another goes along columns for those of the keys and values. Both compute the
// weights again. That is seven products in place of five, but needs no atomics, so a run repeats.

#include "tessera/tensor/cuda/fused_changes.cuh"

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
template <class Scores, class Mask, class Statistic>
__device__ __forceinline__ void through_weights(const FusedOperands& in, const Mask& mask,
                                                const Statistic& statistic, Scores& weights,
                                                Scores& slopes) {
  weights.for_each([&](float& x, int i, int j) {
    x = fast_exp(scaled(x, in.late_scale) - statistic(i, j).lse);
  });
  mask.hide(weights, 0);
  mask.drop(slopes);
  const auto gain = static_cast<float>(in.mask.gain);
  slopes.for_each([&](float& x, int i, int j) {
    x = weights.at(i, j) * (x * gain - statistic(i, j).expected);
  });
  mask.drop(weights);
}

template <class Half, int kDepth>
__device__ __forceinline__ void sum_for_queries(const FusedBackward& a, const FusedPair& pair,
                                                int first_row) {
  constexpr int kKeys = BackwardTile<kDepth>::kKeys;
  using Scores = Fragments<kWarpRows, kKeys>;
  const SharedRows<kDepth> queries{shared_memory()};
  const SharedRows<kDepth> grads = queries.from_row(kBackwardRows);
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
  for_each_seen_key_tile<kBackwardRows, kKeys>(
      pair, first_row, 0, pair.keys(), grads.from_row(kBackwardRows),
      [&](int key, SharedRows<kDepth> keys, SharedRows<kDepth> values, bool needs_mask) {
        if (own_row >= a.in.rows) return;
        const TileMask<Scores, false> mask(pair, own_row, key, needs_mask);
        ChangedScores<Scores, false> changed;
        Scores weights;
        Scores slopes;
        add_row_products<Half>(weights, queries.from_row(warp() * kWarpRows), keys);
        changed.apply(pair, own_row, key, weights);
        add_row_products<Half>(slopes, grads.from_row(warp() * kWarpRows), values);
        through_weights(
            a.in, mask, [&](int i, int) { return statistics[i]; }, weights, slopes);
        changed.backward(pair, own_row, key, slopes);
        add_product<Half>(sums, slopes, keys);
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
        const TileMask<Scores, true> mask(pair, row, own_key, needs_mask);
        const RowStatistic* statistics = statistics_of(a, pair) + row;
        ChangedScores<Scores, true> changed;
        Scores weights;
        Scores slopes;
        add_row_products<Half>(weights, keys.from_row(warp() * kWarpRows), queries(stage));
        changed.apply(pair, row, own_key, weights);
        add_row_products<Half>(slopes, values.from_row(warp() * kWarpRows), grads(stage));
        through_weights(
            a.in, mask, [&](int, int j) { return statistics[Scores::column(j)]; }, weights, slopes);
        add_product<Half>(of_values, weights, own_columns(grads(stage)));
        changed.backward(pair, row, own_key, slopes);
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

/// Unless it is told how many blocks fit, the compiler spills a few registers to fit one more.
template <class Half, int kDepth>
__global__ void __launch_bounds__(kFusedThreads, kDepth == 64 ? 3 : 2)
    fused_queries_kernel(const __grid_constant__ FusedBackward a) {
  const int tiles = backward_tiles(a.in.rows);
  const auto block = static_cast<int>(blockIdx.x);
  sum_for_queries<Half, kDepth>(a, FusedPair(a.in, a.first_pair + block / tiles),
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
  // Batch rows that add to the gradient of one bias go one after another.
  const GpuMatrix& grad_bias = in.mask.changes.grad_bias;
  const auto at_once = static_cast<int>(
      grad_bias.data != nullptr && grad_bias.strides[0] == 0 ? in.mask.key_heads : pairs);
  with_fused_types(dtype, depth, [&]<class Half, int kDepth> {
    using Tile = BackwardTile<kDepth>;
    // The first kernel leaves the statistics for the second.
    for (FusedBackward part = arguments; part.first_pair < pairs; part.first_pair += at_once) {
      launch(fused_queries_kernel<Half, kDepth>,
             {at_once * ceil_div(in.rows, kBackwardRows), dim3(kFusedThreads),
              Tile::shared_bytes(Tile::kKeys)},
             part);
    }
    launch(fused_keys_kernel<Half, kDepth>,
           {pairs * ceil_div(in.mask.keys, kBackwardRows) * (kDepth / Tile::kColumns),
            dim3(kFusedThreads), Tile::shared_bytes(Tile::kQueries)},
           arguments);
  });
}

}  // namespace tessera::detail::cuda
