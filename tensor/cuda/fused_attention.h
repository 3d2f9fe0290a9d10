#pragma once

// Attention on the tensor cores, for the half types. Scores and weights never leave the registers.

#include "tessera/tensor/cuda/attention_mask.h"
#include "tessera/tensor/cuda/divisor.h"

namespace tessera::detail::cuda {

/// Whether the fused kernels take such a problem. They have no atomics, so only batch rows may
/// share the elements of a bias whose gradient is wanted.
bool fits_fused_attention(const AttentionProblem& problem);

/// As in `FusedKernels`, for a problem that fits.
void attend_fused(const AttentionProblem& problem, const Tensor& out, const Tensor& lse);
void attend_fused_backward(const AttentionProblem& problem, const Tensor& out, const Tensor& lse,
                           const Tensor& grad, const Tensor& grad_q, const Tensor& grad_k,
                           const Tensor& grad_v);

/// The depth for which the problem's kernels were compiled: 64, 128 or 256.
int compiled_depth(const AttentionProblem& problem);

// The rest is for the kernels' own files.

/// A [batch, heads, length, depth] whose rows are whole, aligned chunks of eight elements.
struct HeadRows {
  explicit HeadRows(const Tensor& x);

  std::byte* data;
  /// In chunks of 16 bytes. Two are narrow, since they are multiplied for each row that is copied.
  int64_t batch_stride;
  int head_stride;
  int row_stride;
  int depth;
  /// Of float32, and else of the operands' half type.
  bool is_wide;
};

struct FusedOperands {
  GpuMask mask;
  HeadRows q;
  HeadRows k;
  HeadRows v;
  int batch;
  /// Of a pair: queries * group.
  int rows;
  Divisor by_group;
  float scale;
  /// What is left of it after the changes of scores, which apply it themselves: it, or else 1.
  float late_scale;
};

/// Whether the rank's GPU runs the code for sm_90a, which multiplies by warpgroups.
bool multiplies_by_warpgroups();

/// How many rows a block of the forward kernel takes, and how many keys at a time.
struct ForwardTileSize {
  int rows;
  int keys;
};
ForwardTileSize forward_tile_size(int depth);

struct FusedForward {
  FusedOperands in;
  /// With too few queries to fill the GPU, the keys within reach are shared out over `parts`. Each
  /// has results of its own, as further batch rows of `out` and `lse`.
  int parts;
  int first_key;
  int keys_in_part;
  HeadRows out;
  float* lse;
};

/// What the gradient of the keys needs to know of a query's row.
struct alignas(8) RowStatistic {
  float lse;
  /// The dot product of the row's result and gradient.
  float expected;
};

/// Whole tiles of either backward kernel.
constexpr int kStatisticsUnit = 128;

struct FusedBackward {
  FusedOperands in;
  HeadRows out;
  const float* lse;
  HeadRows grad;
  /// [pairs, rows], with the rows padded to a multiple of `kStatisticsUnit`.
  RowStatistic* statistics;
  HeadRows grad_q;
  HeadRows grad_k;
  HeadRows grad_v;
  /// Whether the gradients are added to, which only wide ones are.
  bool adds;
  /// The pair at which a launch of the queries' kernel starts.
  int first_pair = 0;
};

void launch_fused(const FusedForward& arguments, DType dtype, int depth);
void launch_fused(const FusedBackward& arguments, DType dtype, int depth);

/// Merges the contiguous [parts, batch, heads, queries, ...] into `out` and `lse`, or with
/// `overwrites` puts their merger there.
void merge_parts(const Tensor& part_outs, const Tensor& part_lses, bool overwrites,
                 const Tensor& out, const Tensor& lse);

}  // namespace tessera::detail::cuda
