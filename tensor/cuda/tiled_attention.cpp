#include "tessera/tensor/cuda/tiled_attention.h"

#include "tessera/tensor/cuda/blas.h"
#include "tessera/tensor/cuda/cuda_kernels.h"
#include "tessera/tensor/detail/attention_reach.h"

namespace tessera::detail::cuda {
namespace {

/// A problem on the GPU, with its operands as matrices for each pair.
class Operands {
  /// What `mask` points to.
  std::vector<Tensor> tables_;

 public:
  const GpuMask mask;
  const DType dtype;
  const Tensor q;
  const Tensor k;
  const Tensor v;

  explicit Operands(const AttentionProblem& problem)
      : mask(gpu_mask(problem, tables_)),
        dtype(
            promote_types(problem.q.dtype(), promote_types(problem.k.dtype(), problem.v.dtype()))),
        q(grouped(problem.q.to(dtype))),
        k(by_pair(problem.k.to(dtype))),
        v(by_pair(problem.v.to(dtype))) {}

  static Tensor by_pair(const Tensor& x) {
    return x.reshape({x.shape()[0] * x.shape()[1], x.shape()[2], x.shape()[3]});
  }

  /// [batch, heads, queries, ...] as [pairs, queries * group, depth]: a view, unless heads must be
  /// interleaved.
  Tensor grouped(const Tensor& x) const {
    const Tensor view = interleaved(x);
    const Shape& shape = view.shape();
    return view.reshape({shape[0] * shape[1], shape[2] * shape[3], shape[4]});
  }

  /// Brings what was written to `grouped(x)` back to the contiguous `x`.
  void ungroup(const Tensor& rows, const Tensor& x) const {
    if (rows.bytes() == x.bytes() || x.numel() == 0) return;
    const Tensor view = interleaved(x);
    cuda_kernels().copy(rows.reshape(view.shape()), view);
  }

  Tensor query_rows(const Tensor& x, const AttentionTile& tile) const {
    return x.narrow(0, tile.pairs.begin, tile.pairs.size())
        .narrow(1, tile.queries.begin * mask.group, tile.queries.size() * mask.group);
  }

  static Tensor key_rows(const Tensor& x, const AttentionTile& tile) {
    return x.narrow(0, tile.pairs.begin, tile.pairs.size())
        .narrow(1, tile.keys.begin, tile.keys.size());
  }

  /// factor * a b', for rows of the tile's queries and of its keys, in the compute type.
  Tensor products(const Tensor& a, const Tensor& b, const AttentionTile& tile,
                  double factor) const {
    const Shape shape = {tile.pairs.size(), tile.queries.size() * mask.group,
                         round_up(tile.keys.size(), 8)};
    const bool vanishes = a.shape()[2] == 0;
    const DType wide = compute_type(dtype);
    Tensor out = vanishes ? Tensor::zeros(shape, wide, Device::cuda)
                          : Tensor::empty(shape, wide, Device::cuda);
    out = out.narrow(2, 0, tile.keys.size());
    if (!vanishes)
      Gpu::current().blas().multiply(query_rows(a, tile), key_rows(b, tile).transpose(1, 2), out,
                                     factor, 0);
    return out;
  }

  /// A place for what is made from `products`, in the operands' type.
  Tensor successor(const Tensor& products) const {
    return products.dtype() == dtype ? products : with_strides_of(products, dtype);
  }

  static Tensor with_strides_of(const Tensor& products, DType type) {
    const Shape& shape = products.shape();
    return Tensor::empty({shape[0], shape[1], products.strides()[1]}, type, Device::cuda)
        .narrow(2, 0, shape[2]);
  }

 private:
  Tensor interleaved(const Tensor& x) const {
    const Shape& shape = x.shape();
    return x.reshape({shape[0], mask.key_heads, mask.group, shape[2], x.ndim() == 4 ? shape[3] : 1})
        .transpose(2, 3);
  }
};

void add_product(const Tensor& a, const Tensor& b, const Tensor& total, double factor = 1) {
  if (total.numel() > 0) Gpu::current().blas().multiply(a, b, total, factor, 1);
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
        all.push_back({{pair, std::min(pair + most_pairs, pairs)},
                       queries,
                       {key, std::min(key + most_keys, reach.end)}});
      }
    }
  }
  return all;
}

void attend_in_tiles(const AttentionProblem& problem, const AttentionTiling& tiling,
                     const Tensor& out, const Tensor& lse) {
  const std::vector<AttentionTile> tiles = tiles_of(problem, tiling);
  if (tiles.empty()) return;
  const Operands x(problem);
  // Earlier blocks count as one key whose score is their log-sum-exp and whose value is `out`.
  const RunningSoftmax running{x.grouped(out).contiguous(), x.grouped(lse).contiguous(),
                               Tensor::full(lse.shape(), 1, lse.dtype(), Device::cuda)};
  for (const AttentionTile& tile : tiles) {
    const Tensor scores = x.products(x.q, x.k, tile, problem.scale);
    if (x.mask.changes.any) change_scores(x.mask, tile, scores, {});
    const Tensor weights = x.successor(scores);
    weigh_scores(x.mask, tile, scores, weights, running);
    add_product(weights, Operands::key_rows(x.v, tile), x.query_rows(running.out, tile));
  }
  finish_softmax(running);
  x.ungroup(running.out, out);
  x.ungroup(running.highest, lse);
}

void attend_in_tiles_backward(const AttentionProblem& problem, const AttentionTiling& tiling,
                              const Tensor& out, const Tensor& lse, const Tensor& grad,
                              const Tensor& grad_q, const Tensor& grad_k, const Tensor& grad_v) {
  const std::vector<AttentionTile> tiles = tiles_of(problem, tiling);
  if (tiles.empty()) return;
  const Operands x(problem);
  const Tensor grad_rows = x.grouped(grad.to(x.dtype)).contiguous();
  const Tensor expected = row_products(x.grouped(out.to(lse.dtype())).contiguous(), grad_rows);
  const Tensor lse_rows = x.grouped(lse).contiguous();
  const Tensor of_q = x.grouped(grad_q).contiguous();
  const Tensor of_k = Operands::by_pair(grad_k);
  const Tensor of_v = Operands::by_pair(grad_v);
  for (const AttentionTile& tile : tiles) {
    TileGradients m{x.products(x.q, x.k, tile, problem.scale), x.products(grad_rows, x.v, tile, 1)};
    const bool goes_on = x.mask.changes.has_backward;
    const Tensor derivatives =
        goes_on ? Operands::with_strides_of(m.scores, m.scores.dtype()) : Tensor();
    if (x.mask.changes.any) change_scores(x.mask, tile, m.scores, derivatives);
    m.weights = x.successor(m.scores);
    m.grad_scores = goes_on ? m.grad_weights : x.successor(m.grad_weights);
    through_softmax(x.mask, tile, lse_rows, expected, m);
    if (goes_on) {
      m.grad_scores = x.successor(derivatives);
      through_changes(x.mask, tile, m.grad_weights, derivatives, m.grad_scores);
    }
    add_product(m.weights.transpose(1, 2), x.query_rows(grad_rows, tile),
                Operands::key_rows(of_v, tile));
    add_product(m.grad_scores, Operands::key_rows(x.k, tile), x.query_rows(of_q, tile),
                problem.scale);
    add_product(m.grad_scores.transpose(1, 2), x.query_rows(x.q, tile),
                Operands::key_rows(of_k, tile), problem.scale);
  }
  x.ungroup(of_q, grad_q);
}

}  // namespace tessera::detail::cuda
