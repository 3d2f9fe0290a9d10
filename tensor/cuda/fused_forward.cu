// The forward pass of fused attention. A warp takes some rows of queries, and keeps for each the
// highest score so far, the sum of the weights under it and their product with the values. When a
// tile brings a higher score, the two sums shrink by exp(old - new).

#include "tessera/base/rank_context.h"
#include "tessera/tensor/cuda/fused_changes.cuh"
#include "tessera/tensor/cuda/fused_loop.cuh"
#include "tessera/tensor/cuda/teams.cuh"

namespace tessera::detail::cuda {
namespace {

/// Single warps take as many rows as the registers allow, since they use each block of keys for
/// all.
template <int kDepth, bool kByWarpgroups>
using ForwardTile =
    std::conditional_t<kByWarpgroups,
                       ByDepth<kDepth, Tiling<true, 8, 16, 64, 2>, Tiling<true, 8, 16, 128, 1>,
                               Tiling<true, 8, 16, 64, 1>>,
                       ByDepth<kDepth, Tiling<false, 4, 32, 64, 2>, Tiling<false, 4, 32, 48, 2>,
                               Tiling<false, 4, 16, 32, 2>>>;

template <int kRows, int kDepth>
struct RunningSums {
  static constexpr int kOwnRows = kRows / 8;

  __device__ __forceinline__ RunningSums() {
#pragma unroll
    for (float& x : highest) x = -kInfinity<float>;
  }

  /// Turns scores into weights under the highest score so far.
  template <class Scores>
  __device__ __forceinline__ void weigh(Scores& scores) {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      float top = highest[i];
#pragma unroll
      for (int j = 0; j < Scores::kOwnColumns; ++j) top = fmaxf(top, scores.at(i, j));
      top = quad_maximum(top);
      // A finite shift gives a row that has seen nothing weights of zero in place of NaN.
      const float shift = top == -kInfinity<float> ? 0 : top;
      const float shrink = fast_exp(highest[i] - shift);
      highest[i] = top;
      total[i] *= shrink;
#pragma unroll
      for (int j = 0; j < kDepth / 4; ++j) out.at(i, j) *= shrink;
#pragma unroll
      for (int j = 0; j < Scores::kOwnColumns; ++j)
        total[i] += scores.at(i, j) = fast_exp(scores.at(i, j) - shift);
    }
  }

  Fragments<kRows, kDepth> out;
  float highest[kOwnRows];
  /// Of the lane's own columns.
  float total[kOwnRows] = {};
};

template <class Half, int kDepth, class Tile>
__device__ __forceinline__ void attend_rows(const FusedForward& a, const FusedPair& pair,
                                            int first_row, int part) {
  using Scores = typename Tile::Scores;
  using Products = typename Tile::template Products<Half>;
  const SharedRows<kDepth> queries{shared_memory()};
  const int own_row = first_row + warp() * Tile::kWarpRows;
  const int begin = a.first_key + part * a.keys_in_part;
  RunningSums<Tile::kWarpRows, kDepth> running;

  pair.fetch_queries<Tile::kRows, Tile::kThreads>(queries, a.in.q, first_row);
  for_each_seen_key_tile<Tile>(
      pair, first_row, begin, lesser(begin + a.keys_in_part, pair.keys()),
      first_row + Products::first_row() >= a.in.rows, queries.from_row(Tile::kRows),
      [&](int key, SharedRows<kDepth> keys, SharedRows<kDepth> values, bool needs_mask,
          const auto& fetch_next) {
        const TileMask<Scores, false> mask(pair, own_row, key, needs_mask);
        ChangedScores<Scores, false> changed;
        Scores scores;
        Products::start_rows(scores, queries, keys);
        fetch_next();
        Products::finish(scores);
        changed.apply(pair, own_row, key, scores);
        scores.for_each([&](float& x, int, int) { x = scaled(x, a.in.late_scale); });
        mask.hide(scores, -kInfinity<float>);
        running.weigh(scores);
        mask.drop(scores);
        typename Tile::template Halves<Half> weights(scores);
        Products::start_adding(running.out, weights, values);
        Products::finish(running.out);
      });

#pragma unroll
  for (int i = 0; i < Scores::kOwnRows; ++i) {
    const float total = quad_sum(running.total[i]);
    const int row = own_row + Scores::row(i);
    if (row >= a.in.rows) continue;
    store_row<Half>(running.out, i, total == 0 ? 0 : static_cast<float>(a.in.mask.gain) / total,
                    a.out, pair.query_row(a.out, row, part), 0, false);
    if (lane() % 4 == 0) a.lse[pair.query_index(row, part)] = running.highest[i] + logf(total);
  }
}

template <class Half, int kDepth, class Tile>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kBlocks)
    fused_forward_kernel(const __grid_constant__ FusedForward a) {
  if constexpr (is_compiled(Tile::kByWarpgroups)) {
    const int tiles = (a.in.rows + Tile::kRows - 1) / Tile::kRows;
    const auto block = static_cast<int>(blockIdx.x);
    // Blocks that run together share keys in the cache. Late rows see the most, so they start
    // first.
    attend_rows<Half, kDepth, Tile>(a, FusedPair(a.in, block / tiles / a.parts),
                                    (tiles - 1 - block % tiles) * Tile::kRows,
                                    block / tiles % a.parts);
  }
}

constexpr bool kHasWarpgroups = is_compiled(true);

/// It is never run. Its limit of threads tells the host which code the driver has loaded.
__global__ void __launch_bounds__(kHasWarpgroups ? 4 * kWarp : kWarp) marker_kernel() {}

struct MergeArguments {
  const float* part_outs;
  const float* part_lses;
  int64_t parts;
  int64_t rows;
  int64_t part_depth;
  bool overwrites;
  Elements out;
  int64_t shape[4];
  int64_t strides[3];
  float* lse;
};

__global__ void merge_parts_kernel(const __grid_constant__ MergeArguments a) {
  for_each_row(a.rows, [&](int64_t row) {
    const auto lse_of = [&](int64_t part) { return a.part_lses[part * a.rows + row]; };
    const float before = a.overwrites ? -kInfinity<float> : a.lse[row];
    const float top = row_maximum(a.parts, before, lse_of);
    const float shift = top == -kInfinity<float> ? 0 : top;
    const float total = expf(before - shift) + row_sum<float>(a.parts, [&](int64_t part) {
                          return expf(lse_of(part) - shift);
                        });
    const int64_t first = row / a.shape[2] / a.shape[1] * a.strides[0] +
                          row / a.shape[2] % a.shape[1] * a.strides[1] +
                          row % a.shape[2] * a.strides[2];
    for_each_column(a.shape[3], [&](int64_t i) {
      float sum = a.overwrites ? 0 : a.out.load<float>(first + i) * expf(before - shift);
      for (int64_t part = 0; part < a.parts; ++part)
        sum += a.part_outs[(part * a.rows + row) * a.part_depth + i] * expf(lse_of(part) - shift);
      a.out.store(first + i, total == 0 ? 0 : sum / total);
    });
    if (threadIdx.x == 0) a.lse[row] = shift + logf(total);
  });
}

}  // namespace

bool multiplies_by_warpgroups() {
  struct Loaded {
    Loaded() {
      check(cudaFuncGetAttributes(&marker, reinterpret_cast<const void*>(marker_kernel)),
            "loading the kernels");
    }
    cudaFuncAttributes marker = {};
  };
  Gpu::current();
  return RankContext::current().state<Loaded>().marker.maxThreadsPerBlock > kWarp;
}

ForwardTileSize forward_tile_size(int depth) {
  ForwardTileSize size = {};
  with_fused_types(DType::bfloat16, depth, [&]<class Half, int kDepth, bool kByWarpgroups> {
    using Tile = ForwardTile<kDepth, kByWarpgroups>;
    size = {Tile::kRows, Tile::kOthers};
  });
  return size;
}

void launch_fused(const FusedForward& arguments, DType dtype, int depth) {
  const FusedOperands& in = arguments.in;
  with_fused_types(dtype, depth, [&]<class Half, int kDepth, bool kByWarpgroups> {
    using Tile = ForwardTile<kDepth, kByWarpgroups>;
    const int64_t blocks =
        in.batch * in.mask.key_heads * arguments.parts * ceil_div(in.rows, Tile::kRows);
    launch(fused_forward_kernel<Half, kDepth, Tile>,
           {blocks, dim3(Tile::kThreads), Tile::shared_bytes(1, kDepth)}, arguments);
  });
}

void merge_parts(const Tensor& part_outs, const Tensor& part_lses, bool overwrites,
                 const Tensor& out, const Tensor& lse) {
  const Shape& shape = out.shape();
  const Shape& strides = out.strides();
  launch(merge_parts_kernel, team_each(lse.numel(), shape[3]),
         {on_gpu<float>(part_outs),
          on_gpu<float>(part_lses),
          part_lses.numel() / lse.numel(),
          lse.numel(),
          part_outs.size(3),
          overwrites,
          Elements(out),
          {shape[0], shape[1], shape[2], shape[3]},
          {strides[0], strides[1], strides[2]},
          on_gpu<float>(lse)});
}

}  // namespace tessera::detail::cuda
