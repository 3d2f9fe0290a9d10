#include "tessera/nn/detail/low_rank_adapter.h"

#include "tessera/nn/detail/parameter_state.h"
#include "tessera/ops/binary.h"
#include "tessera/ops/detail/elementwise.h"
#include "tessera/ops/linalg.h"
#include "tessera/ops/random.h"

namespace tessera::detail {

const LowRankAdapter* LowRankAdapter::of(const nn::Module& module) {
  const auto* layer = dynamic_cast<const nn::Linear*>(&module);
  return layer != nullptr ? layer->adapter_.get() : nullptr;
}

// With these roles, a style cuts the one of the two that has the dim which it cuts in the weight.
void LowRankAdapter::attach_to(const nn::Linear& layer) const {
  ParameterState::of(a)->is_adapter = ParameterState::of(b)->is_adapter = true;
  layer.parameters_.push_back({"lora_A", a, {.input_dim = 1}});
  layer.parameters_.push_back({"lora_B", b, {.output_dim = 0}});
  layer.adapter_ = std::make_shared<const LowRankAdapter>(*this);
}

void LowRankAdapter::remove_from(const nn::Linear& layer) {
  std::erase_if(layer.parameters_, [](const nn::NamedParameter& named) {
    return ParameterState::of(named.parameter)->is_adapter;
  });
  layer.adapter_.reset();
}

DTensor LowRankAdapter::added_to(const DTensor& y, const DTensor& x, bool is_training) const {
  const DTensor narrow =
      linear(is_training && dropout > 0 ? tessera::dropout(x, dropout) : x, a.value());
  // A row-wise layer's sum stays pending, so that a plan can still reduce-scatter it.
  return add_term(y, linear(scale() == 1 ? narrow : narrow * scale(), b.value()));
}

}  // namespace tessera::detail
