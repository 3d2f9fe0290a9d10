#pragma once

// The heads that share a key head form one matrix, whose row r is head r % group of query
// r / group. A *pair* is a batch row and a key head, and has one such matrix.

#include <vector>

#include "tessera/tensor/detail/draw.h"
#include "tessera/tensor/detail/fused_kernels.h"

namespace tessera::detail::cuda {

/// Ascending indices for a kernel: `list` on the GPU, or else those from `first` on.
struct IndexList {
  const int64_t* list;
  int64_t first;
};

/// What documents and padding say of `kSummarizedKeys` consecutive positions.
struct MaskSummary {
  int64_t lowest_document;
  int64_t highest_document;
  bool any_visible;
  bool all_visible;
};
constexpr int64_t kSummarizedKeys = 64;

/// A matrix of `ScoreChanges`, whose strides are zero where it broadcasts. `data` may be null.
struct GpuMatrix {
  std::byte* data;
  DType dtype;
  int64_t strides[4];
};

/// `ScoreChanges` for a kernel.
struct GpuChanges {
  bool any;
  /// Whether a score's gradient must go back through the cap or to the bias.
  bool has_backward;
  bool has_all_columns;
  double softcap;
  GpuMatrix bias;
  const void* slopes;
  GpuMatrix mask;
  GpuMatrix grad_bias;
};

/// A problem's mask, dropout and changes of scores, with their tables on the GPU.
struct GpuMask {
  int64_t key_heads;
  int64_t group;
  int64_t queries;
  int64_t keys;
  IndexList query_positions;
  IndexList key_positions;
  bool causal;
  int64_t window;
  int64_t all_keys;
  const int64_t* documents;
  const uint8_t* visible;
  /// [batch, all keys / kSummarizedKeys], if there are documents or padding.
  const MaskSummary* summaries;

  bool drops;
  Draw kept;
  /// What a weight that is kept is multiplied with.
  double gain;
  int64_t all_heads;
  int64_t all_queries;
  IndexList batch_indices;
  IndexList head_indices;

  GpuChanges changes;
};

/// `tables` keeps what the mask points to, and must live until the kernels are queued.
GpuMask gpu_mask(const AttentionProblem& problem, std::vector<Tensor>& tables);

/// Of int64 documents and bool padding, each a contiguous [batch, keys] or undefined.
Tensor summarize_mask(const Tensor& documents, const Tensor& visible);

}  // namespace tessera::detail::cuda
