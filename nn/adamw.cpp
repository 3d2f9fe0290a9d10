#include "tessera/nn/adamw.h"

#include <cmath>
#include <unordered_set>

#include "tessera/ops/detail/support.h"
#include "tessera/tensor/detail/fused_kernels.h"

namespace tessera::nn {
namespace {

using namespace detail;

void check(const AdamWOptions& options) {
  const auto within = [](double value, double limit) { return value >= 0 && value < limit; };
  if (!within(options.lr, INFINITY) || !within(options.eps, INFINITY) ||
      !within(options.weight_decay, INFINITY) || !within(options.beta1, 1) ||
      !within(options.beta2, 1)) {
    fail(
        "AdamW: lr {}, eps {} and weight_decay {} must be finite and 0 or more, and the betas {} "
        "and {} from 0 to below 1",
        options.lr, options.eps, options.weight_decay, options.beta1, options.beta2);
  }
}

}  // namespace

AdamW::AdamW(const std::vector<DTensor>& parameters, const AdamWOptions& options)
    : options(options) {
  check(options);
  std::unordered_set<const TensorState*> seen;
  for (const DTensor& parameter : parameters) {
    if (!parameter.needs_grad() || !parameter.is_leaf() || !parameter.layout().pending().empty()) {
      fail("AdamW: parameter {}, {}, must be a leaf with requires_grad() and no Partial",
           states_.size(), parameter.layout());
    }
    if (!seen.insert(&state_of(parameter)).second)
      fail("AdamW: parameter {} stands twice; list a tied weight once", states_.size());
    states_.push_back({parameter});
  }
}

void AdamW::step() {
  check(options);
  for (State& state : states_) {
    const DTensor grad = state.parameter.grad();
    if (!grad.defined()) continue;
    if (grad.layout() != state.parameter.layout()) {
      fail("AdamW: a parameter lies as {}, but its gradient as {}; redistribute neither in place",
           state.parameter.layout(), grad.layout());
    }
    const Tensor& shard = writable_shard(state.parameter);
    const DType wide = compute_type(shard.dtype());
    if (state.steps++ == 0) {
      state.mean = Tensor::full(shard.shape(), 0, wide, shard.device());
      state.square = Tensor::full(shard.shape(), 0, wide, shard.device());
    }
    const auto* run = kernels(shard);
    if (run == nullptr) continue;
    // A copy of the optimizer shares its moments until now.
    state.mean.mutable_bytes();
    state.square.mutable_bytes();
    const Tensor values = shard.to(wide);
    run->fused().adamw(
        {options.lr, options.beta1, options.beta2, options.eps, options.weight_decay, state.steps},
        state_of(grad).shard.to(wide).contiguous(), values, state.mean, state.square);
    if (wide != shard.dtype()) run->copy(values, shard);
  }
}

void AdamW::zero_grad() const {
  for (const State& state : states_) state.parameter.zero_grad();
}

}  // namespace tessera::nn
