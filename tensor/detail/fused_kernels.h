#pragma once

#include <cstdint>
#include <span>

#include "tessera/base/rank_context.h"
#include "tessera/tensor/detail/quantized_rows.h"
#include "tessera/tensor/update.h"

namespace tessera::detail {

/// Layer norm if `centered`, else RMS norm, of the rows of a contiguous [rows, width]. Where the
/// device keeps half types, the tensors of that shape share any floating dtype, and the weight and
/// the bias each have any.
struct NormProblem {
  Tensor x;
  /// [width], or undefined.
  Tensor weight;
  double eps;
  bool centered;
};

/// Which keys a query sees, by global positions.
struct AttentionMask {
  bool causal = false;
  /// With `causal`, how many of the latest keys are seen; zero for all.
  int64_t window = 0;
  /// The number of all keys.
  int64_t keys = 0;
  /// [batch, all keys], or empty: where each key's document starts, and whether it may be seen.
  std::span<const int64_t> documents = {};
  std::span<const uint8_t> visible = {};
  /// On cuda they never come to the host: these are the ids and the bools as they were given.
  Tensor gpu_documents = {};
  Tensor gpu_visible = {};

  /// The keys that a query at `position` can see at most.
  Run reach(int64_t position) const {
    if (!causal) return {0, keys};
    return {window > 0 && position >= window ? position - window + 1 : 0,
            std::max<int64_t>(position + 1, 0)};
  }
};

/// Drops a weight as `dropout` would drop that element of the whole [batch, heads, queries, keys].
struct AttentionDropout {
  double p = 0;
  GeneratorState state = {};
  /// The global numbers of heads and queries, and the global index of each local batch row and
  /// head.
  int64_t heads = 0;
  int64_t queries = 0;
  std::span<const int64_t> batch_indices = {};
  std::span<const int64_t> head_indices = {};
};

/// What happens to a scaled score before the softmax, in the order of these fields. The matrices
/// are strided [batch, heads, queries, columns] of the local rows, in which an extent of 1
/// broadcasts.
struct ScoreChanges {
  /// Zero for none.
  double softcap = 0;
  /// Of any floating dtype.
  Tensor bias = {};
  /// ALiBi's: a contiguous [heads] of the compute type.
  Tensor slopes = {};
  /// True where a key may be seen.
  Tensor mask = {};
  /// Whether a key's column is its global position. If not, it is its index in the block.
  bool has_all_columns = true;
  /// If defined, backward adds to it. It is contiguous, in the bias's shape and the compute type.
  Tensor grad_bias = {};

  bool any() const { return softcap != 0 || bias.defined() || slopes.defined() || mask.defined(); }
};

/// The stride of a dim that broadcasts if its extent is 1.
inline int64_t broadcast_stride(const Tensor& x, int dim) {
  return x.shape()[dim] == 1 ? 0 : x.strides()[dim];
}

/// Attention of some queries on one block of keys. The last dims have stride 1.
struct AttentionProblem {
  /// [batch, heads, queries, depth]; consecutive heads share a key head.
  Tensor q;
  /// [batch, key heads, keys, depth] and [batch, key heads, keys, value depth].
  Tensor k;
  Tensor v;
  /// Ascending global positions.
  std::span<const int64_t> query_positions;
  std::span<const int64_t> key_positions;
  double scale;
  AttentionMask mask;
  AttentionDropout dropout;
  /// The block has keys, there is no other, and the device keeps half types. The results are then
  /// written, not added to. But for the log-sum-exp they have the operands' dtype, and any strides
  /// of dense rows.
  bool alone = false;
  ScoreChanges changes = {};
};

/// The gradient of cross-entropy for the classes that a rank holds:
/// exp(logits[r, j] - normalizer[r]) * scale[r], less of_target[r] where j is target[r].
struct CrossEntropyGradient {
  /// [rows, classes]; the others have one element for each row.
  Tensor logits;
  Tensor normalizer;
  Tensor scale;
  Tensor of_target;
  /// int64, and -1 for a class that is elsewhere.
  Tensor target;
};

struct AdamWStep {
  double lr;
  double beta1;
  double beta2;
  double eps;
  double weight_decay;
};

struct SgdStep {
  double lr;
  double momentum;
  double weight_decay;
  bool nesterov;
};

/// Kernels that do in one pass what would take several primitives. Unless it says otherwise, all
/// tensors of a call are float32, or all float64.
class FusedKernels {
 public:
  virtual ~FusedKernels() = default;

  /// `bias` may be undefined.
  virtual void norm(const NormProblem& problem, const Tensor& bias, const Tensor& out) const = 0;
  /// `grad_weight` has the compute type.
  virtual void norm_backward(const NormProblem& problem, const Tensor& grad, const Tensor& grad_x,
                             const Tensor& grad_weight) const = 0;

  // In the next four, tensors are contiguous. Those of [rows, n] share any floating dtype, and
  // those with an element for each row have its compute type.

  /// The softmax of each row, or its logarithm. A row with NaN or without a finite maximum gives
  /// NaN.
  virtual void softmax(const Tensor& x, bool logarithm, const Tensor& out) const = 0;
  /// From the result `y` and its gradient.
  virtual void softmax_backward(const Tensor& y, const Tensor& grad, bool logarithm,
                                const Tensor& out) const = 0;
  /// out[r] is the sum over j of exp(x[r, j] - shift[r]), which ranks can add up. n may be zero.
  virtual void sum_exponentials(const Tensor& x, const Tensor& shift, const Tensor& out) const = 0;
  virtual void cross_entropy_backward(const CrossEntropyGradient& problem,
                                      const Tensor& out) const = 0;

  /// Turns the halves (a, b) of each row into (a cos - b sin, b cos + a sin), or with `backwards`
  /// by the opposite angles. `x` and `out` are [i, j, k, depth] of one floating dtype, and the
  /// others [i, j, k, depth / 2] of its compute type. All four are strided, with stride 1 in the
  /// last dim unless that has one element.
  virtual void rotate(const Tensor& x, const Tensor& cosines, const Tensor& sines, bool backwards,
                      const Tensor& out) const = 0;

  /// Adds x * rows^T to `out`, for contiguous float32 [m, k] and [m, n]. It is for few rows of `x`.
  virtual void quantized_product(const Tensor& x, const QuantizedRows& rows,
                                 const Tensor& out) const = 0;
  /// `out` has a type that `operand_type` gives for float32 or a half type.
  virtual void dequantize(const QuantizedRows& rows, const Tensor& out) const = 0;

  /// Merges the block into `out` and its log-sum-exp `lse`, [batch, heads, queries]. Before the
  /// first block, and for a query that sees no key, they are zero and -inf, or the sink.
  virtual void attention(const AttentionProblem& problem, const Tensor& out,
                         const Tensor& lse) const = 0;
  /// Adds the block's share to the three gradients, given the merged results of all blocks. `grad`
  /// has stride 1 in its last dim.
  virtual void attention_backward(const AttentionProblem& problem, const Tensor& out,
                                  const Tensor& lse, const Tensor& grad, const Tensor& grad_q,
                                  const Tensor& grad_k, const Tensor& grad_v) const = 0;

  /// With two moments for each parameter, and with one or none.
  virtual void adamw(const AdamWStep& step, std::span<const Update> updates) const = 0;
  virtual void sgd(const SgdStep& step, std::span<const Update> updates) const = 0;
};

}  // namespace tessera::detail
