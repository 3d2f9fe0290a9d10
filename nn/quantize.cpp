#include "tessera/nn/quantize.h"

#include "tessera/base/detail/format.h"
#include "tessera/nn/detail/parameter_state.h"
#include "tessera/nn/layers.h"

namespace tessera::nn {

void quantize(const Module& module) {
  std::vector<std::pair<Parameter, bool>> weights;
  for (const auto& [name, part] : module.named_modules()) {
    if (const auto* linear = dynamic_cast<const Linear*>(part)) {
      weights.emplace_back(linear->weight, linear->is_transposed());
    } else if (const auto* table = dynamic_cast<const Embedding*>(part)) {
      weights.emplace_back(table->weight, false);
    } else {
      continue;
    }
    if (weights.back().first.has_value()) {
      detail::fail(
          "quantize: the layer \"{}\" has its weight already; call it before initialize or load",
          name);
    }
  }
  for (const auto& [weight, is_transposed] : weights) {
    detail::ParameterState::of(weight)->quantizes_transposed = is_transposed;
  }
}

}  // namespace tessera::nn
