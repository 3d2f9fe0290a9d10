#pragma once

// Attention in tiles with a running softmax, so that memory is linear in the length. cuBLAS makes
// a tile's scores and applies its weights, and our kernels do what lies between. One batched
// product serves the pairs of a tile, and sums a group's gradients for the keys by itself.

#include "tessera/tensor/cuda/attention_mask.h"

namespace tessera::detail::cuda {

struct AttentionTiling {
  int64_t queries = 512;
  /// The most scores of a tile. It has as many pairs as `keys` leave room for, and more keys where
  /// there is room left, as in decoding.
  int64_t scores = int64_t{32} << 20;
  int64_t keys = 2048;
};

/// As in `FusedKernels`, for a problem that is not `alone`. q, k and v may be of a half type.
void attend_in_tiles(const AttentionProblem& problem, const AttentionTiling& tiling,
                     const Tensor& out, const Tensor& lse);
void attend_in_tiles_backward(const AttentionProblem& problem, const AttentionTiling& tiling,
                              const Tensor& out, const Tensor& lse, const Tensor& grad,
                              const Tensor& grad_q, const Tensor& grad_k, const Tensor& grad_v);

struct AttentionTile {
  Run pairs;
  Run queries;
  Run keys;
};

/// Those that the causal mask and the window do not hide wholly.
std::vector<AttentionTile> tiles_of(const AttentionProblem& problem, const AttentionTiling& tiling);

/// The running softmax of all rows: each row of `out` is still to be divided by its `total`, and
/// both are scaled by exp(-highest).
struct RunningSoftmax {
  Tensor out;
  Tensor highest;
  Tensor total;
};

// A tile's matrices are [pairs, queries * group, keys], and all have the same strides. One that is
// written may be the one that is read.

/// Changes the scores in place. `derivatives`, if defined, gets those of the new ones by the old.
void change_scores(const GpuMask& mask, const AttentionTile& tile, const Tensor& scores,
                   const Tensor& derivatives);
/// Adds the gradients of the changed scores to that of the bias, if it is wanted. `grad_scores`
/// gets those of the given scores, and may be `derivatives` but not `grad_changed`.
void through_changes(const GpuMask& mask, const AttentionTile& tile, const Tensor& grad_changed,
                     const Tensor& derivatives, const Tensor& grad_scores);

/// Takes the tile into `running`, all but the product of `weights` with the values.
void weigh_scores(const GpuMask& mask, const AttentionTile& tile, const Tensor& scores,
                  const Tensor& weights, const RunningSoftmax& running);
/// Leaves the result in `out` and its log-sum-exp in `highest`.
void finish_softmax(const RunningSoftmax& running);

/// For each row, the dot product of two contiguous [pairs, rows, depth].
Tensor row_products(const Tensor& out, const Tensor& grad);

struct TileGradients {
  Tensor scores;
  Tensor grad_weights;
  /// Written.
  Tensor weights;
  Tensor grad_scores;
};
void through_softmax(const GpuMask& mask, const AttentionTile& tile, const Tensor& lse,
                     const Tensor& expected, const TileGradients& matrices);

}  // namespace tessera::detail::cuda
