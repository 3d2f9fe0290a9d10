#pragma once

// What one rank computes for `swiglu_experts`.

#include "tessera/moe/detail/routing_table.h"
#include "tessera/tensor/detail/local_groups.h"

namespace tessera::detail {

/// What the forward pass leaves for backward.
struct ExpertActivations {
  /// The tokens that have arrived, and their weights.
  Tensor tokens;
  Tensor weights;
  /// For each row.
  Tensor gate;
  Tensor up;
};

/// One gradient of the experts' weights. It is written, or added to if it `has_total`.
struct ExpertGradient {
  Tensor shard;
  bool has_total = false;
};

class LocalExperts {
 public:
  /// `table` must outlive it.
  LocalExperts(const RoutingTable& table, const Tensor& gate_up, Tensor down);

  /// Sends the tokens, and takes them through the first projections.
  ExpertActivations project(const Tensor& x, const Tensor& weights) const;
  /// Finishes them and brings them back, as [tokens, width].
  Tensor answer(const ExpertActivations& activations) const;

  /// Gives the gradients of the tokens and of their weights if `of_tokens`, and fills the two
  /// others if they are defined.
  std::vector<Tensor> backward(const ExpertActivations& activations, const Tensor& grad,
                               bool of_tokens, const ExpertGradient& of_gate_up,
                               const ExpertGradient& of_down) const;

 private:
  const RoutingTable& table_;
  std::vector<local::RowGroup> groups_;
  int64_t hidden_;
  /// Each is [experts, out, in].
  Tensor gate_;
  Tensor up_;
  Tensor down_;
};

}  // namespace tessera::detail
