#pragma once

#include <cstdint>
#include <span>

#include "tessera/tensor/tensor.h"

namespace tessera::detail {

/// Layer norm if `centered`, else RMS norm, of the rows of a contiguous [rows, width].
struct NormProblem {
  Tensor x;
  /// [width], or undefined.
  Tensor weight;
  double eps;
  bool centered;
};

/// Attention of some queries on some keys. The last dims have stride 1.
struct AttentionProblem {
  /// [batch, heads, queries, depth]; consecutive heads share a key head.
  Tensor q;
  /// [batch, key heads, keys, depth] and [batch, key heads, keys, value depth].
  Tensor k;
  Tensor v;
  /// Ascending global positions, from which the mask comes.
  std::span<const int64_t> query_positions;
  std::span<const int64_t> key_positions;
  double scale;
  bool causal;
};

struct AdamWStep {
  double lr;
  double beta1;
  double beta2;
  double eps;
  double weight_decay;
  /// 1 for the first step.
  int64_t number;
};

/// Kernels that do in one pass what would take several primitives. All tensors of a call are
/// float32, or all float64.
class FusedKernels {
 public:
  virtual ~FusedKernels() = default;

  /// `bias` may be undefined.
  virtual void norm(const NormProblem& problem, const Tensor& bias, const Tensor& out) const = 0;
  /// Adds to `grad_weight`.
  virtual void norm_backward(const NormProblem& problem, const Tensor& grad, const Tensor& grad_x,
                             const Tensor& grad_weight) const = 0;

  /// `lse` is [batch, heads, queries]. A query that sees no key gives zeros and an lse of -inf.
  virtual void attention(const AttentionProblem& problem, const Tensor& out,
                         const Tensor& lse) const = 0;
  /// Adds to the three gradients. `grad` has stride 1 in its last dim.
  virtual void attention_backward(const AttentionProblem& problem, const Tensor& out,
                                  const Tensor& lse, const Tensor& grad, const Tensor& grad_q,
                                  const Tensor& grad_k, const Tensor& grad_v) const = 0;

  /// Updates the parameter and both moments, all contiguous.
  virtual void adamw(const AdamWStep& step, const Tensor& grad, const Tensor& parameter,
                     const Tensor& mean, const Tensor& square) const = 0;
};

}  // namespace tessera::detail
