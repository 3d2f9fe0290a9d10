// The backward pass of fused attention. One kernel goes along rows of scores and sums the gradients
// of the queries, and another goes along columns for those of the keys and values. Both compute the
// weights again. That is seven products in place of five, but needs no atomics, so a run repeats.

#include "tessera/tensor/cuda/fused_changes.cuh"
#include "tessera/tensor/cuda/fused_loop.cuh"

namespace tessera::detail::cuda {
namespace {

template <int kDepth, bool kByWarpgroups>
using QueriesTile =
    std::conditional_t<kByWarpgroups,
                       ByDepth<kDepth, Tiling<true, 8, 16, 64, 2>, Tiling<true, 8, 16, 64, 1>,
                               Tiling<true, 8, 16, 32, 1>>,
                       ByDepth<kDepth, Tiling<false, 4, 16, 64, 3>, Tiling<false, 4, 16, 64, 2>,
                               Tiling<false, 4, 16, 16, 2>>>;

template <int kDepth, bool kByWarpgroups>
using KeysTile =
    std::conditional_t<kByWarpgroups,
                       ByDepth<kDepth, Tiling<true, 4, 16, 64, 2>, Tiling<true, 8, 16, 64, 1>,
                               Tiling<true, 8, 16, 32, 1>>,
                       ByDepth<kDepth, Tiling<false, 4, 16, 64, 2>, Tiling<false, 4, 16, 32, 2>,
                               Tiling<false, 4, 16, 16, 2>>>;

/// The registers hold so many columns of the keys' and values' gradients. Other blocks do the rest.
template <int kDepth>
constexpr int kKeyColumns = std::min(kDepth, 128);

constexpr int kStatisticBytes = sizeof(RowStatistic);

__device__ int padded_rows(const FusedOperands& in) {
  return (in.rows + kStatisticsUnit - 1) / kStatisticsUnit * kStatisticsUnit;
}

__device__ RowStatistic* statistics_of(const FusedBackward& a, const FusedPair& pair) {
  return a.statistics +
         (pair.mask.batch * a.in.mask.key_heads + pair.mask.key_head) * padded_rows(a.in);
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

/// From the products q k' and grad v', which were started in that order, to the weights that were
/// kept and the scores' gradient, but for the factors of dropout and the scale. `statistic(i, j)`
/// is that of the element's query, and `change()` applies the changes of scores.
template <class Products, class Scores, class Mask, class Statistic, class Change>
__device__ __forceinline__ void through_weights(const FusedOperands& in, const Mask& mask,
                                                const Statistic& statistic, const Change& change,
                                                Scores& weights, Scores& slopes) {
  Products::template finish<1>(weights);
  if (in.mask.changes.any) {
    // A function that is not inlined must not meet registers that a product is writing.
    Products::finish(slopes);
    change();
  }
  weights.for_each([&](float& x, int i, int j) {
    x = fast_exp(scaled(x, in.late_scale) - statistic(i, j).lse);
  });
  mask.hide(weights, 0);
  Products::finish(slopes);
  mask.drop(slopes);
  const auto gain = static_cast<float>(in.mask.gain);
  slopes.for_each([&](float& x, int i, int j) {
    x = weights.at(i, j) * (x * gain - statistic(i, j).expected);
  });
  mask.drop(weights);
}

template <class Half, int kDepth, class Tile>
__device__ __forceinline__ void sum_for_queries(const FusedBackward& a, const FusedPair& pair,
                                                int first_row) {
  static_assert(kStatisticsUnit % Tile::kRows == 0);
  using Scores = typename Tile::Scores;
  using Products = typename Tile::template Products<Half>;
  const SharedRows<kDepth> queries{shared_memory()};
  const SharedRows<kDepth> grads = queries.from_row(Tile::kRows);
  const int own_row = first_row + warp() * Tile::kWarpRows;

  pair.fetch_queries<Tile::kRows, Tile::kThreads>(queries, a.in.q, first_row);
  pair.fetch_queries<Tile::kRows, Tile::kThreads>(grads, a.grad, first_row);
  RowStatistic statistics[Scores::kOwnRows];
#pragma unroll
  for (int i = 0; i < Scores::kOwnRows; ++i) {
    statistics[i] = row_statistic<Half>(a, pair, own_row + Scores::row(i));
    if (lane() % 4 == 0) statistics_of(a, pair)[own_row + Scores::row(i)] = statistics[i];
  }
  Fragments<Tile::kWarpRows, kDepth> sums;
  for_each_seen_key_tile<Tile>(
      pair, first_row, 0, pair.keys(), first_row + Products::first_row() >= a.in.rows,
      grads.from_row(Tile::kRows),
      [&](int key, SharedRows<kDepth> keys, SharedRows<kDepth> values, bool needs_mask,
          const auto& fetch_next) {
        const TileMask<Scores, false> mask(pair, own_row, key, needs_mask);
        ChangedScores<Scores, false> changed;
        Scores weights;
        Scores slopes;
        Products::start_rows(weights, queries, keys);
        Products::start_rows(slopes, grads, values);
        fetch_next();
        through_weights<Products>(
            a.in, mask, [&](int i, int) { return statistics[i]; },
            [&] { changed.apply(pair, own_row, key, weights); }, weights, slopes);
        changed.backward(pair, own_row, key, slopes);
        typename Tile::template Halves<Half> of_scores(slopes);
        Products::start_adding(sums, of_scores, keys);
        Products::finish(sums);
      });

#pragma unroll
  for (int i = 0; i < Scores::kOwnRows; ++i) {
    const int row = own_row + Scores::row(i);
    if (row < a.in.rows)
      store_row<Half>(sums, i, a.in.scale, a.grad_q, pair.query_row(a.grad_q, row), 0, a.adds);
  }
}

template <class Half, int kDepth, class Tile>
__device__ __forceinline__ void sum_for_keys(const FusedBackward& a, const FusedPair& pair,
                                             int first_key, int first_column) {
  constexpr int kQueries = Tile::kOthers;
  static_assert(QueriesTile<kDepth, Tile::kByWarpgroups>::kRows % kQueries == 0);
  using Scores = typename Tile::Scores;
  using Products = typename Tile::template Products<Half>;
  const SharedRows<kDepth> keys{shared_memory()};
  const SharedRows<kDepth> values = keys.from_row(Tile::kRows);
  const auto queries = [&](int stage) {
    return values.from_row(Tile::kRows + 2 * stage * kQueries);
  };
  const auto grads = [&](int stage) { return queries(stage).from_row(kQueries); };
  const auto statistics = [&](int stage, int row) {
    return queries(2).address + (stage * kQueries + row) * kStatisticBytes;
  };
  const int own_key = first_key + warp() * Tile::kWarpRows;

  pair.fetch_keys<Tile::kRows, Tile::kThreads>(keys, a.in.k, first_key);
  pair.fetch_keys<Tile::kRows, Tile::kThreads>(values, a.in.v, first_key);
  Fragments<Tile::kWarpRows, kKeyColumns<kDepth>> of_keys;
  Fragments<Tile::kWarpRows, kKeyColumns<kDepth>> of_values;
  for_each_seen_tile<Tile>(
      0, a.in.rows, first_key + Products::first_row() >= pair.keys(),
      [&](int row) { return tile_coverage(pair, row, kQueries, first_key, Tile::kRows); },
      [&](int row, int stage) {
        pair.fetch_queries<kQueries, Tile::kThreads>(queries(stage), a.in.q, row);
        pair.fetch_queries<kQueries, Tile::kThreads>(grads(stage), a.grad, row);
        const auto own = static_cast<int>(threadIdx.x) * (16 / kStatisticBytes);
        if (own < kQueries)
          copy_async(statistics(stage, own), statistics_of(a, pair) + row + own, true);
      },
      [&](int row, int stage, bool needs_mask, const auto& fetch_next) {
        const TileMask<Scores, true> mask(pair, row, own_key, needs_mask);
        const auto statistic = [&](int /*i*/, int j) {
          const float2 both = load_shared(statistics(stage, Scores::column(j)));
          return RowStatistic{both.x, both.y};
        };
        ChangedScores<Scores, true> changed;
        Scores weights;
        Scores slopes;
        Products::start_rows(weights, keys, queries(stage));
        Products::start_rows(slopes, values, grads(stage));
        fetch_next();
        through_weights<Products>(
            a.in, mask, statistic, [&] { changed.apply(pair, row, own_key, weights); }, weights,
            slopes);
        typename Tile::template Halves<Half> kept(weights);
        changed.backward(pair, row, own_key, slopes);
        typename Tile::template Halves<Half> of_scores(slopes);
        Products::start_adding(of_values, kept, grads(stage).from_column(first_column));
        Products::start_adding(of_keys, of_scores, queries(stage).from_column(first_column));
        Products::finish(of_keys);
        Products::finish(of_values);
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

template <class Half, int kDepth, class Tile>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kBlocks)
    fused_queries_kernel(const __grid_constant__ FusedBackward a) {
  if constexpr (is_compiled(Tile::kByWarpgroups)) {
    const int tiles = (a.in.rows + Tile::kRows - 1) / Tile::kRows;
    const auto block = static_cast<int>(blockIdx.x);
    sum_for_queries<Half, kDepth, Tile>(a, FusedPair(a.in, a.first_pair + block / tiles),
                                        (tiles - 1 - block % tiles) * Tile::kRows);
  }
}

template <class Half, int kDepth, class Tile>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kBlocks)
    fused_keys_kernel(const __grid_constant__ FusedBackward a) {
  if constexpr (is_compiled(Tile::kByWarpgroups)) {
    constexpr int kSlices = kDepth / kKeyColumns<kDepth>;
    const int tiles = (static_cast<int>(a.in.mask.keys) + Tile::kRows - 1) / Tile::kRows;
    const auto block = static_cast<int>(blockIdx.x);
    sum_for_keys<Half, kDepth, Tile>(a, FusedPair(a.in, block / kSlices / tiles),
                                     block / kSlices % tiles * Tile::kRows,
                                     block % kSlices * kKeyColumns<kDepth>);
  }
}

}  // namespace

void launch_fused(const FusedBackward& arguments, DType dtype, int depth) {
  const FusedOperands& in = arguments.in;
  const int64_t pairs = in.batch * in.mask.key_heads;
  // Batch rows that add to the gradient of one bias go one after another.
  const GpuMatrix& grad_bias = in.mask.changes.grad_bias;
  const auto at_once = static_cast<int>(
      grad_bias.data != nullptr && grad_bias.strides[0] == 0 ? in.mask.key_heads : pairs);
  with_fused_types(dtype, depth, [&]<class Half, int kDepth, bool kByWarpgroups> {
    using Queries = QueriesTile<kDepth, kByWarpgroups>;
    using Keys = KeysTile<kDepth, kByWarpgroups>;
    // The first kernel leaves the statistics for the second.
    for (FusedBackward part = arguments; part.first_pair < pairs; part.first_pair += at_once) {
      launch(fused_queries_kernel<Half, kDepth, Queries>,
             {at_once * ceil_div(in.rows, Queries::kRows), dim3(Queries::kThreads),
              Queries::shared_bytes(2, kDepth)},
             part);
    }
    launch(
        fused_keys_kernel<Half, kDepth, Keys>,
        {pairs * ceil_div(in.mask.keys, Keys::kRows) * (kDepth / kKeyColumns<kDepth>),
         dim3(Keys::kThreads), Keys::shared_bytes(2, kDepth) + 2 * Keys::kOthers * kStatisticBytes},
        arguments);
  });
}

}  // namespace tessera::detail::cuda
