#include "tessera/moe/detail/local_experts.h"

#include "tessera/tensor/detail/local_ops.h"

namespace tessera::detail {
namespace {

Tensor gated(const Tensor& gate, const Tensor& up) {
  return local::map(MapOp::swiglu, gate.dtype(), {&gate, &up});
}

/// Multiplies each row of `x`, which nobody else has, by its factor.
void scale_rows(const Tensor& x, const Tensor& factors) {
  const std::array inputs = {&x, &factors};
  if (const Kernels* run = kernels(x)) run->map(MapOp::mul, compute_type(x.dtype()), inputs, x);
}

}  // namespace

LocalExperts::LocalExperts(const RoutingTable& table, const Tensor& gate_up, Tensor down)
    : table_(table),
      groups_(local::groups_of(table.sizes())),
      hidden_(down.size(2)),
      gate_(gate_up.narrow(1, 0, hidden_)),
      up_(gate_up.narrow(1, hidden_, hidden_)),
      down_(std::move(down)) {}

ExpertActivations LocalExperts::project(const Tensor& x, const Tensor& weights) const {
  Work tokens = table_.send(x);
  Work factors = table_.send(weights);
  ExpertActivations made{tokens.wait(), factors.wait(), {}, {}};
  const Tensor rows = table_.spread(made.tokens);
  made.gate = local::grouped_matmul(rows, gate_.transpose(1, 2), groups_);
  made.up = local::grouped_matmul(rows, up_.transpose(1, 2), groups_);
  return made;
}

Tensor LocalExperts::answer(const ExpertActivations& activations) const {
  const auto& [tokens, weights, gate, up] = activations;
  return table_.send_back(
      table_.sum(local::grouped_matmul(gated(gate, up), down_.transpose(1, 2), groups_), weights));
}

// A row's answer is w * down h. So with u = grad down, the gradient of w is the dot product of u
// and h, and that of h is w * u: the answers themselves need not be kept.
std::vector<Tensor> LocalExperts::backward(const ExpertActivations& activations, const Tensor& grad,
                                           bool of_tokens, const ExpertGradient& of_gate_up,
                                           const ExpertGradient& of_down) const {
  const auto& [tokens, weights, gate, up] = activations;
  const DType dtype = gate.dtype();
  const Tensor factors = table_.picks_to_rows(weights);
  Tensor grad_rows = table_.spread(table_.send(grad).wait());
  Tensor grad_hidden = local::grouped_matmul(grad_rows, down_, groups_);
  Tensor hidden = gated(gate, up);
  Tensor grad_factors;
  if (of_tokens) {
    const Tensor terms = local::map(MapOp::mul, compute_type(dtype), {&grad_hidden, &hidden});
    grad_factors = local::reduce(ReduceOp::sum, terms, {1}, weights.dtype());
  }
  if (of_down.shard.defined()) {
    scale_rows(hidden, factors);
    local::grouped_outer(grad_rows, hidden, groups_, of_down.has_total, of_down.shard);
  }
  hidden = grad_rows = {};

  scale_rows(grad_hidden, factors);
  const Tensor grad_gate = local::map(MapOp::swiglu_backward, dtype, {&gate, &up, &grad_hidden});
  const Tensor grad_up = gated(gate, std::exchange(grad_hidden, {}));
  if (of_gate_up.shard.defined()) {
    const Tensor rows = table_.spread(tokens);
    const auto& [out, adds] = of_gate_up;
    local::grouped_outer(grad_gate, rows, groups_, adds, out.narrow(1, 0, hidden_));
    local::grouped_outer(grad_up, rows, groups_, adds, out.narrow(1, hidden_, hidden_));
  }
  if (!of_tokens) return {};
  grad_rows = local::grouped_matmul(grad_gate, gate_, groups_);
  local::add_grouped_matmul(grad_rows, grad_up, up_, groups_);
  return {table_.send_back(table_.sum(grad_rows)),
          table_.send_back(table_.rows_to_picks(grad_factors))};
}

}  // namespace tessera::detail
