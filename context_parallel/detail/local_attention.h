#pragma once

#include "tessera/context_parallel/detail/ring.h"

namespace tessera::detail {

/// One rank's part of an attention call, on shards in the plan's working layouts. Blocks are merged
/// and gradients summed in the compute type, so the error of a half type does not grow with the
/// ring.
class LocalAttention {
 public:
  LocalAttention(const Call& call, const AttentionSettings& settings);

  struct Result {
    Tensor out;
    Tensor lse;
  };
  Result forward(const Tensor& q, const KeysAndValues& own) const;

  /// Of q, k, v and the settings' `gradients`. They are pending sums along the mesh dims where the
  /// arrangement says so.
  std::vector<Tensor> backward(const Tensor& q, const KeysAndValues& own, const Result& result,
                               const Tensor& grad) const;

 private:
  AttentionProblem problem(const Tensor& q, const KeysAndValues& block,
                           const std::vector<int64_t>& key_positions, bool alone) const;
  /// The log-sum-exp before any key. A sink counts as a key whose value is zero.
  Tensor first_lse(const Shape& shape, DType dtype, Device device) const;
  Tensor sinks_gradient(const Result& result, const Tensor& grad) const;
  /// Whether one call of a kernel that keeps half types gives the results.
  bool is_alone(const Tensor& q, const KeysAndValues& own) const;
  Result merge_across_ranks(const Result& own) const;

  const AttentionSchedule& schedule_;
  Visibility visibility_;
  std::unique_ptr<Ring> ring_;
  std::vector<int64_t> query_positions_;
  double scale_;
  ScoreChanges changes_;
  /// [1, heads, 1] of the compute type, or undefined.
  Tensor sinks_;
  bool wants_sinks_gradient_;
  AttentionDropout dropout_;
  std::vector<int64_t> batch_indices_;
  std::vector<int64_t> head_indices_;
};

}  // namespace tessera::detail
