#include "tessera/tensor/cuda/attention.h"

#include "tessera/tensor/cuda/blas.h"
#include "tessera/tensor/cuda/cuda_kernels.h"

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
      : mask(upload_mask(problem)),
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
                         ceil_div(tile.keys.size(), 8) * 8};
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
    if (products.dtype() == dtype) return products;
    const Shape& shape = products.shape();
    return Tensor::empty({shape[0], shape[1], products.strides()[1]}, dtype, Device::cuda)
        .narrow(2, 0, shape[2]);
  }

 private:
  Tensor interleaved(const Tensor& x) const {
    const Shape& shape = x.shape();
    return x.reshape({shape[0], mask.key_heads, mask.group, shape[2], x.ndim() == 4 ? shape[3] : 1})
        .transpose(2, 3);
  }

  template <class T>
  const T* upload(std::span<const T> values) {
    if (values.empty()) return nullptr;
    const Tensor host =
        Tensor::from_blob(values.data(), {std::ssize(values)}, {1}, dtype_of<T>(), Device::cpu, {});
    return on_gpu<T>(tables_.emplace_back(host.to(Device::cuda)));
  }

  IndexList upload_list(std::span<const int64_t> indices) {
    if (indices.empty()) return {};
    const bool consecutive = indices.back() - indices.front() + 1 == std::ssize(indices);
    return {consecutive ? nullptr : upload(indices), indices.front()};
  }

  GpuMask upload_mask(const AttentionProblem& problem) {
    const AttentionDropout& dropout = problem.dropout;
    const int64_t key_heads = problem.k.shape()[1];
    return {.key_heads = key_heads,
            .group = problem.q.shape()[1] / key_heads,
            .queries = problem.q.shape()[2],
            .query_positions = upload_list(problem.query_positions),
            .key_positions = upload_list(problem.key_positions),
            .causal = problem.mask.causal,
            .window = problem.mask.window,
            .all_keys = problem.mask.keys,
            .documents = upload(problem.mask.documents),
            .visible = upload(problem.mask.visible),
            .drops = dropout.p > 0,
            .kept = Draw({Distribution::Kind::bernoulli, 1 - dropout.p, 0}, dropout.state,
                         DType::boolean),
            .gain = 1 / (1 - dropout.p),
            .all_heads = dropout.heads,
            .all_queries = dropout.queries,
            .batch_indices = upload_list(dropout.batch_indices),
            .head_indices = upload_list(dropout.head_indices)};
  }
};

void add_product(const Tensor& a, const Tensor& b, const Tensor& total, double factor = 1) {
  if (total.numel() > 0) Gpu::current().blas().multiply(a, b, total, factor, 1);
}

}  // namespace

void attend(const AttentionProblem& problem, const AttentionTiling& tiling, const Tensor& out,
            const Tensor& lse) {
  const std::vector<AttentionTile> tiles = tiles_of(problem, tiling);
  if (tiles.empty()) return;
  const Operands x(problem);
  // Earlier blocks count as one key whose score is their log-sum-exp and whose value is `out`.
  const RunningSoftmax running{x.grouped(out).contiguous(), x.grouped(lse).contiguous(),
                               Tensor::full(lse.shape(), 1, lse.dtype(), Device::cuda)};
  for (const AttentionTile& tile : tiles) {
    const Tensor scores = x.products(x.q, x.k, tile, problem.scale);
    const Tensor weights = x.successor(scores);
    weigh_scores(x.mask, tile, scores, weights, running);
    add_product(weights, Operands::key_rows(x.v, tile), x.query_rows(running.out, tile));
  }
  finish_softmax(running);
  x.ungroup(running.out, out);
  x.ungroup(running.highest, lse);
}

void attend_backward(const AttentionProblem& problem, const AttentionTiling& tiling,
                     const Tensor& out, const Tensor& lse, const Tensor& grad, const Tensor& grad_q,
                     const Tensor& grad_k, const Tensor& grad_v) {
  const std::vector<AttentionTile> tiles = tiles_of(problem, tiling);
  if (tiles.empty()) return;
  const Operands x(problem);
  const Tensor grad_rows = x.grouped(grad.to(x.dtype)).contiguous();
  const Tensor expected = row_products(x.grouped(out).contiguous(), grad_rows);
  const Tensor lse_rows = x.grouped(lse).contiguous();
  const Tensor of_q = x.grouped(grad_q).contiguous();
  const Tensor of_k = Operands::by_pair(grad_k);
  const Tensor of_v = Operands::by_pair(grad_v);
  for (const AttentionTile& tile : tiles) {
    TileGradients m{x.products(x.q, x.k, tile, problem.scale), x.products(grad_rows, x.v, tile, 1)};
    m.weights = x.successor(m.scores);
    m.grad_scores = x.successor(m.grad_weights);
    through_softmax(x.mask, tile, lse_rows, expected, m);
    add_product(m.weights.transpose(1, 2), x.query_rows(grad_rows, tile),
                Operands::key_rows(of_v, tile));
    add_product(m.grad_scores, Operands::key_rows(x.k, tile), x.query_rows(of_q, tile),
                problem.scale);
    add_product(m.grad_scores.transpose(1, 2), x.query_rows(x.q, tile),
                Operands::key_rows(of_k, tile), problem.scale);
  }
  x.ungroup(of_q, grad_q);
}

void CudaKernels::attention(const AttentionProblem& problem, const Tensor& out,
                            const Tensor& lse) const {
  attend(problem, {}, out, lse);
}

void CudaKernels::attention_backward(const AttentionProblem& problem, const Tensor& out,
                                     const Tensor& lse, const Tensor& grad, const Tensor& grad_q,
                                     const Tensor& grad_k, const Tensor& grad_v) const {
  attend_backward(problem, {}, out, lse, grad, grad_q, grad_k, grad_v);
}

}  // namespace tessera::detail::cuda
