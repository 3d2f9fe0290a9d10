// Attention in tiles with a running softmax, so that memory is linear in the length. This file
// orders the tiles and shares them among threads.

#include "tessera/tensor/cpu/attention_tile.h"
#include "tessera/tensor/cpu/cpu_kernels.h"
#include "tessera/tensor/cpu/parallel.h"

namespace tessera::detail::cpu {
namespace {

/// So many tiles of queries visit a tile of keys while it is in the cache.
constexpr size_t kBand = 4;

/// Every `every`-th of some things, from `first`.
struct Comb {
  int64_t first = 0;
  int64_t every = 1;
};

/// A thread's part of the work: some heads, counted through the batch, and of each some tiles.
struct Share {
  Run heads;
  Comb queries = {};
  Comb keys = {};
};

struct ForwardPass {
  /// Queries write only their own results.
  static constexpr bool kWritesKeys = false;

  void start(auto& tile) const { tile.start_forward(); }
  void visit(auto& tile, Run keys) const { tile.forward(keys); }
  void finish(auto& tile) const { tile.finish_forward(); }
};

struct BackwardPass {
  static constexpr bool kWritesKeys = true;

  void start(auto& tile) const { tile.start_backward(grads); }
  void visit(auto& tile, Run keys) const { tile.backward(keys, grads); }
  void finish(auto& tile) const { tile.finish_backward(grads); }

  AttentionGradients grads;
};

template <class T, class Pass>
void run_band(std::vector<QueryTile<T>>& band, Comb keys, const Pass& pass) {
  if (band.empty()) return;
  for (QueryTile<T>& tile : band) pass.start(tile);
  for (int64_t i = band.front().reach().begin / kKeyTile; i * kKeyTile < band.back().reach().end;
       ++i) {
    if (i % keys.every != keys.first) continue;
    for (QueryTile<T>& tile : band) pass.visit(tile, {i * kKeyTile, (i + 1) * kKeyTile});
  }
  for (QueryTile<T>& tile : band) pass.finish(tile);
  band.clear();
}

template <class T, class Pass>
void run_share(const AttentionProblem& problem, const AttentionResults& results,
               const std::vector<Run>& tiles, const Share& share, const Pass& pass) {
  // Aligned, since Eigen's products depend on that and a run must repeat bit for bit.
  std::vector<Vector<T>> scratch((2 * std::min(kQueryTile, problem.q.shape()[2]) + 1) *
                                 kScoreStride / kLanes<T>);
  std::vector<QueryTile<T>> band;
  for (int64_t head = share.heads.begin; head < share.heads.end; ++head) {
    for (int64_t i = 0; i < std::ssize(tiles); ++i) {
      if ((head + i) % share.queries.every != share.queries.first) continue;
      band.emplace_back(problem, results, head, tiles[i], reinterpret_cast<T*>(scratch.data()));
      if (band.size() == kBand) run_band(band, share.keys, pass);
    }
    run_band(band, share.keys, pass);
  }
}

/// The heads of one key head add to the same gradients. So threads take whole key heads as far as
/// those go round. Of the rest each takes some queries, and in each of several turns other keys.
///
/// A bias's gradient adds to what threads must not share. One that serves all batch rows has them
/// go one after another, one for all heads leaves only the turns, and one for all keys only one
/// thread.
template <class T, class Pass>
void run_pass(const AttentionProblem& problem, const AttentionResults& results, const Pass& pass) {
  const Shape& q = problem.q.shape();
  const Shape& k = problem.k.shape();
  const Tensor& grad_bias = problem.changes.grad_bias;
  const auto serves_all = [&](int dim) { return grad_bias.defined() && grad_bias.size(dim) == 1; };
  const int64_t rows = serves_all(0) ? 1 : q[0];
  const int64_t heads = rows * q[1];
  const int64_t group = q[1] / k[1];
  const std::vector<Run> tiles = query_tiles(problem.query_positions, kQueryTile, kKeyTile);
  const int threads = serves_all(3) ? 1 : threads_for(heads * q[2] * k[2] * q[3] / 4);
  const int64_t each = serves_all(1) ? 0 : rows * k[1] / threads * group;
  const int turns = Pass::kWritesKeys ? threads : 1;
  const auto run = [&](const Share& share) { run_share<T>(problem, results, tiles, share, pass); };
  for (int64_t first = 0; first < q[0] * q[1]; first += heads) {
    if (each > 0) {
      on_threads(threads, [&](int t) { run({{first + t * each, first + (t + 1) * each}}); });
    }
    const Run rest{first + threads * each, first + heads};
    for (int turn = 0; turn < turns && rest.size() > 0; ++turn) {
      on_threads(threads, [&](int t) { run({rest, {t, threads}, {(t + turn) % turns, turns}}); });
    }
  }
}

}  // namespace

void CpuKernels::attention(const AttentionProblem& problem, const Tensor& out,
                           const Tensor& lse) const {
  with_float_type(out.dtype(), [&]<class T>(T) {
    run_pass<T>(problem, {out, lse}, ForwardPass());
  });
}

void CpuKernels::attention_backward(const AttentionProblem& problem, const Tensor& out,
                                    const Tensor& lse, const Tensor& grad, const Tensor& grad_q,
                                    const Tensor& grad_k, const Tensor& grad_v) const {
  with_float_type(out.dtype(), [&]<class T>(T) {
    run_pass<T>(problem, {out, lse}, BackwardPass{{grad, grad_q, grad_k, grad_v}});
  });
}

}  // namespace tessera::detail::cpu
