#include "tessera/moe/mixture.h"

#include <cmath>

#include "tessera/dtensor/detail/recipe.h"
#include "tessera/moe/detail/composed_experts.h"
#include "tessera/moe/detail/load_counter.h"
#include "tessera/moe/load_balancing.h"
#include "tessera/moe/swiglu_experts.h"
#include "tessera/ops/detail/support.h"
#include "tessera/ops/ops.h"

namespace tessera::moe {
namespace {

using detail::as_type;
using detail::fail;

nn::Initializer initializer_for(int64_t in, const MixtureOptions& options) {
  return options.initializer ? options.initializer
                             : nn::uniform(1 / std::sqrt(static_cast<double>(in)));
}

Shape checked_router_shape(int64_t width, int64_t hidden, int64_t experts,
                           const MixtureOptions& options) {
  if (std::min({width, hidden, experts}) < 1 || options.shared_hidden < 0) {
    fail(
        "Mixture: width {}, hidden {} and experts {} must be 1 or more, and shared_hidden {} 0 or "
        "more",
        width, hidden, experts, options.shared_hidden);
  }
  if (options.top_k < 1 || options.top_k > experts)
    fail("Mixture: top_k is {}; it must be from 1 to the {} experts", options.top_k, experts);
  const double factor = options.capacity_factor.value_or(1);
  if (!std::isfinite(options.scale) || !std::isfinite(factor) || factor <= 0) {
    fail("Mixture: scale {} must be finite, and capacity_factor {} finite and above 0",
         options.scale, factor);
  }
  if (options.shared_gate && options.shared_hidden == 0)
    fail("Mixture: shared_gate needs shared experts; set shared_hidden");
  return {experts, width};
}

/// Sigmoids may all be rounded to zero, and then stay so.
DTensor divided_by_sum(const DTensor& scores) {
  return scores / (sum(scores, -1, {.keepdim = true}) + 1e-20);
}

/// The sum over the tokens of `x`, [..., last].
DTensor summed_over_tokens(const DTensor& x) {
  return x.ndim() == 1 ? x : sum(x, detail::all_dims(x.ndim() - 1));
}

}  // namespace

/// Several shared experts are one with all their hidden units.
class Mixture::Shared {
 public:
  Shared(int64_t width, const MixtureOptions& options)
      : gate_proj(width, options.shared_hidden, without_bias(options)),
        up_proj(width, options.shared_hidden, without_bias(options)),
        down_proj(options.shared_hidden, width, without_bias(options)) {
    if (options.shared_gate) gate.emplace(width, 1, without_bias(options));
  }

  // The gate comes before the last product, whose sum so may stay pending.
  DTensor operator()(const DTensor& x) const {
    const DTensor gates = gate_proj(x);
    const DTensor hidden = swiglu(gates, up_proj(x));
    return down_proj(gate ? hidden * sigmoid((*gate)(x)) : hidden);
  }

  nn::Linear gate_proj;
  nn::Linear up_proj;
  nn::Linear down_proj;
  std::optional<nn::Linear> gate;

 private:
  static nn::LinearOptions without_bias(const MixtureOptions& options) {
    return {.bias = false, .initializer = options.initializer};
  }
};

Mixture::Mixture(int64_t width, int64_t hidden, int64_t experts, const MixtureOptions& options)
    : router(checked_router_shape(width, hidden, experts, options),
             initializer_for(width, options)),
      bias(options.balancing_bias ? nn::Parameter({experts}, nn::constant(0), {.trainable = false})
                                  : nn::Parameter()),
      gate_up({experts, 2 * hidden, width}, initializer_for(width, options)),
      down({experts, width, hidden}, initializer_for(hidden, options)),
      options_(options),
      counter_(std::make_shared<detail::LoadCounter>()) {
  add(options.names.router, router);
  add(options.names.bias, bias);
  add(options.names.gate_up, gate_up, {.expert_dim = 0, .hidden_dim = 1, .hidden_segments = 2});
  add(options.names.down, down, {.expert_dim = 0, .hidden_dim = 2});
  if (options.shared_hidden == 0) return;
  shared_ = std::make_unique<const Shared>(width, options);
  add("shared_expert.gate_proj", shared_->gate_proj);
  add("shared_expert.up_proj", shared_->up_proj);
  add("shared_expert.down_proj", shared_->down_proj);
  if (shared_->gate) add("shared_expert_gate", *shared_->gate);
}

Mixture::~Mixture() = default;

DTensor Mixture::operator()(const DTensor& x, const MixtureInputs& inputs) const {
  return call(x, [&](const DTensor& input) { return mix(input, inputs); });
}

void Mixture::check_input(const DTensor& x, const DTensor& mask) const {
  detail::require_floating("Mixture", x);
  const int least_dims = options_.capacity_factor ? 2 : 1;
  if (x.ndim() < least_dims || x.size(-1) != router.shape()[1]) {
    fail("Mixture: the input has the shape {}; it must be [..., {}{}]", x.shape(),
         options_.capacity_factor ? "length, " : "", router.shape()[1]);
  }
  if (options_.capacity_factor && x.ndim() == 2 &&
      RankContext::current().state<detail::Recording>().rows.count > 0) {
    fail(
        "Mixture: the input {} is one sequence, so its capacity would depend on the micro-batches; "
        "give it the shape [batch, length, width]",
        x.shape());
  }
  if (!mask.defined()) return;
  detail::require_mask("Mixture", mask);
  if (mask.shape() != x.shape().slice(0, x.ndim() - 1)) {
    fail("Mixture: the mask has the shape {}, but the input {}; give one element for each token",
         mask.shape(), x.shape());
  }
}

DTensor Mixture::mix(const DTensor& input, const MixtureInputs& inputs) const {
  check_input(input, inputs.mask);
  const DTensor is_real = inputs.mask.defined() ? unsqueeze(inputs.mask, -1) : DTensor();
  const auto if_real = [&](const DTensor& x, Scalar otherwise) {
    return is_real.defined() ? where(is_real, x, otherwise) : x;
  };
  const DTensor x = if_real(input, 0);
  const DTensor logits = linear(as_type(x, compute_type(x.dtype())), router.value());
  const bool is_softmax = options_.scoring == Scoring::softmax;
  const DTensor scores = is_softmax ? softmax(logits, -1) : sigmoid(logits);
  // Logits have the order of the scores, without the ties of those that are rounded to 0 or 1.
  const DTensor best =
      topk(bias.defined() ? scores.detach() + bias.value() : logits.detach(), options_.top_k)
          .indices;
  DTensor weights = gather(scores, -1, best);
  if (options_.normalize) weights = divided_by_sum(weights);
  if (options_.scale != 1) weights = weights * options_.scale;

  DTensor is_chosen;
  const bool counts = is_training() || counter_->counts_outside_training();
  if (counts || inputs.log != nullptr || options_.capacity_factor) {
    is_chosen =
        if_real(scatter(zeros_like(logits, {.dtype = DType::boolean}), -1, best, true), false);
    const DTensor picks = as_type(summed_over_tokens(is_chosen), DType::int64);
    // A second run must save what the first did, but must not count again.
    const bool is_first_run = !RankContext::current().state<detail::Recording>().recomputes;
    if (counts && is_first_run) detail::count_picks(counter_, picks);
    if (inputs.log != nullptr) {
      const DTensor probabilities = if_real(is_softmax ? scores : divided_by_sum(scores), 0);
      const DTensor sizes = if_real(logsumexp(logits, -1, {.keepdim = true}), 0);
      const RouterLog::Entry entry{this, picks, summed_over_tokens(probabilities),
                                   sum(sizes * sizes)};
      if (is_first_run) inputs.log->add(entry);
    }
  }

  const detail::ExpertOperands in{x, if_real(best, -1), weights, gate_up.value(), down.value()};
  DTensor routed;
  if (options_.capacity_factor) {
    const auto length = static_cast<double>(x.size(-2));
    const double share =
        length * static_cast<double>(options_.top_k) / static_cast<double>(experts());
    // 1.1 * 50 is a little above 55 in binary.
    const double wanted = *options_.capacity_factor * share * (1 - 1e-12);
    const double capacity = std::min(std::ceil(wanted), length);
    routed = detail::experts_with_capacity(in, is_chosen, static_cast<int64_t>(capacity));
  } else {
    routed = swiglu_experts(x, in.chosen, weights, in.gate_up, in.down);
  }
  return shared_ ? routed + (*shared_)(x) : routed;
}

}  // namespace tessera::moe
