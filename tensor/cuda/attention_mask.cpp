#include "tessera/tensor/cuda/attention_mask.h"

#include "tessera/tensor/cuda/gpu.h"

namespace tessera::detail::cuda {
namespace {

bool is_same_view(const Tensor& a, const Tensor& b) {
  return a.bytes() == b.bytes() && a.shape() == b.shape() && a.strides() == b.strides() &&
         a.dtype() == b.dtype();
}

/// A rank's latest documents and padding as the kernels read them. All layers of a step pass the
/// same tensors, which cannot change in place while they are held here.
struct PreparedMask {
  Tensor given_documents;
  Tensor given_visible;
  Tensor documents;
  Tensor visible;
  Tensor summaries;
};

PreparedMask prepare(const Tensor& documents, const Tensor& visible) {
  if (!documents.defined() && !visible.defined()) return {};
  auto& latest = RankContext::current().state<PreparedMask>();
  if (is_same_view(latest.given_documents, documents) &&
      is_same_view(latest.given_visible, visible))
    return latest;
  PreparedMask made{documents, visible};
  if (documents.defined()) made.documents = documents.to(DType::int64).contiguous();
  if (visible.defined()) made.visible = visible.contiguous();
  made.summaries = summarize_mask(made.documents, made.visible);
  // The owner of lent memory waits to get it back.
  const auto is_lent = [](const Tensor& x) { return x.defined() && x.storage().block()->foreign; };
  if (!is_lent(documents) && !is_lent(visible)) latest = made;
  return made;
}

IndexList index_list(std::span<const int64_t> indices, std::vector<Tensor>& tables) {
  if (indices.empty()) return {};
  if (indices.back() - indices.front() + 1 == std::ssize(indices))
    return {nullptr, indices.front()};
  const Tensor host =
      Tensor::from_blob(indices.data(), {std::ssize(indices)}, {1}, DType::int64, Device::cpu, {});
  return {on_gpu<int64_t>(tables.emplace_back(host.to(Device::cuda))), indices.front()};
}

GpuMatrix gpu_matrix(const Tensor& x) {
  if (!x.defined()) return {};
  GpuMatrix matrix{on_gpu(x), x.dtype(), {}};
  for (int dim = 0; dim < 4; ++dim) matrix.strides[dim] = broadcast_stride(x, dim);
  return matrix;
}

GpuChanges gpu_changes(const ScoreChanges& changes) {
  return {.any = changes.any(),
          .has_backward = changes.softcap != 0 || changes.grad_bias.defined(),
          .has_all_columns = changes.has_all_columns,
          .softcap = changes.softcap,
          .bias = gpu_matrix(changes.bias),
          .slopes = on_gpu(changes.slopes),
          .mask = gpu_matrix(changes.mask),
          .grad_bias = gpu_matrix(changes.grad_bias)};
}

}  // namespace

GpuMask gpu_mask(const AttentionProblem& problem, std::vector<Tensor>& tables) {
  const AttentionDropout& dropout = problem.dropout;
  const PreparedMask rows = prepare(problem.mask.gpu_documents, problem.mask.gpu_visible);
  tables.insert(tables.end(), {rows.documents, rows.visible, rows.summaries});
  const int64_t key_heads = problem.k.shape()[1];
  return {.key_heads = key_heads,
          .group = problem.q.shape()[1] / key_heads,
          .queries = problem.q.shape()[2],
          .keys = problem.k.shape()[2],
          .query_positions = index_list(problem.query_positions, tables),
          .key_positions = index_list(problem.key_positions, tables),
          .causal = problem.mask.causal,
          .window = problem.mask.window,
          .all_keys = problem.mask.keys,
          .documents = on_gpu<int64_t>(rows.documents),
          .visible = on_gpu<uint8_t>(rows.visible),
          .summaries = on_gpu<MaskSummary>(rows.summaries),
          .drops = dropout.p > 0,
          .kept = Draw({Distribution::Kind::bernoulli, 1 - dropout.p, 0}, dropout.state,
                       DType::boolean),
          .gain = dropout.p == 1 ? 0 : 1 / (1 - dropout.p),
          .all_heads = dropout.heads,
          .all_queries = dropout.queries,
          .batch_indices = index_list(dropout.batch_indices, tables),
          .head_indices = index_list(dropout.head_indices, tables),
          .changes = gpu_changes(problem.changes)};
}

}  // namespace tessera::detail::cuda
