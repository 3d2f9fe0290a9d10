#include "tessera/nn/lora.h"

#include <cmath>
#include <map>

#include "tessera/nn/detail/low_rank_adapter.h"
#include "tessera/nn/detail/parameter_state.h"
#include "tessera/ops/detail/support.h"
#include "tessera/ops/ops.h"

namespace tessera::nn {
namespace {

using detail::fail;
using detail::LowRankAdapter;
using detail::ParameterState;

std::vector<const Linear*> chosen_layers(const Module& module,
                                         const std::vector<std::string>& patterns) {
  std::vector<const Linear*> chosen;
  std::vector<std::string> unused = patterns;
  std::string example;
  for (const auto& [name, part] : module.named_modules()) {
    const auto* layer = dynamic_cast<const Linear*>(part);
    if (layer == nullptr) continue;
    if (example.empty()) example = name;
    const auto fits = [&name = name](const std::string& pattern) { return matches(pattern, name); };
    if (std::ranges::none_of(patterns, fits)) continue;
    if (LowRankAdapter::of(*layer) != nullptr)
      fail("add_lora: the layer \"{}\" has an adapter already", name);
    std::erase_if(unused, fits);
    chosen.push_back(layer);
  }
  if (chosen.empty() || !unused.empty()) {
    fail(
        "add_lora: the pattern \"{}\" fits no Linear; named_modules() lists the names, such as "
        "\"{}\"",
        unused.empty() ? "" : unused[0], example);
  }
  return chosen;
}

}  // namespace

void add_lora(const Module& module, const LoraOptions& options) {
  const double alpha = options.alpha.value_or(options.rank);
  if (options.rank < 1 || !std::isfinite(alpha) || alpha <= 0 ||
      !(options.dropout >= 0 && options.dropout < 1)) {
    fail(
        "add_lora: rank {} must be 1 or more, alpha {} finite and above 0, and dropout {} from 0 "
        "up to 1",
        options.rank, alpha, options.dropout);
  }
  const std::vector<NamedParameter> others = module.named_parameters();
  for (const NamedParameter& named : others) {
    if (named.parameter.placements().empty()) continue;
    fail("add_lora: \"{}\" is placed already; add adapters before any plan, and before the weights",
         named.name);
  }
  for (const Linear* layer : chosen_layers(module, options.layers)) {
    const Shape& shape = layer->weight.shape();
    const int64_t in = shape[layer->is_transposed() ? 0 : 1];
    const int64_t out = shape[layer->is_transposed() ? 1 : 0];
    LowRankAdapter{Parameter({options.rank, in}, uniform(1 / std::sqrt(static_cast<double>(in)))),
                   Parameter({out, options.rank}, constant(0)), alpha, options.dropout}
        .attach_to(*layer);
  }
  for (const NamedParameter& named : others) {
    ParameterState& state = *ParameterState::of(named.parameter);
    state.starts_frozen = !state.is_adapter;
  }
}

void merge_lora(const Module& module) {
  std::map<const ParameterState*, int> names_of;
  for (const NamedParameter& named : module.named_parameters())
    ++names_of[ParameterState::of(named.parameter).get()];
  std::vector<const Linear*> layers;
  for (const auto& [name, part] : module.named_modules()) {
    if (LowRankAdapter::of(*part) == nullptr) continue;
    const Parameter& weight = layers.emplace_back(static_cast<const Linear*>(part))->weight;
    if (weight.is_quantized() || names_of[ParameterState::of(weight).get()] > 1) {
      fail(
          "merge_lora: the weight of \"{}\" is {}, so it cannot take its adapter in; keep the "
          "adapter apart",
          name, weight.is_quantized() ? "quantised" : "tied to another layer's");
    }
  }
  const NoGrad unrecorded;
  for (const Linear* layer : layers) {
    const LowRankAdapter& adapter = *LowRankAdapter::of(*layer);
    const DTensor& weight = layer->weight.stored();
    const DType wide = compute_type(weight.dtype());
    // Each rank makes its own shard of the product, from the two small factors whole.
    const auto whole = [&](const Parameter& factor) {
      return to(factor.stored(), wide).redistribute(Placements(weight.mesh().ndim()));
    };
    const DTensor a = whole(adapter.a);
    const DTensor b = whole(adapter.b) * adapter.scale();
    const auto cut_like = [&](const DTensor& x, int dim) {
      return index_select(x, dim, arange_like(weight, dim));
    };
    const bool is_transposed = layer->is_transposed();
    const DTensor product =
        matmul(cut_like(is_transposed ? a.t() : b, 0), cut_like(is_transposed ? b.t() : a, 1));
    layer->weight.set_value(to(weight + product, weight.dtype()));
    LowRankAdapter::remove_from(*layer);
  }
}

}  // namespace tessera::nn
