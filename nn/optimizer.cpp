#include "tessera/nn/optimizer.h"

#include <cmath>
#include <unordered_set>

#include "tessera/autograd/backward.h"
#include "tessera/dtensor/detail/uses.h"
#include "tessera/dtensor/replicas.h"
#include "tessera/nn/module.h"
#include "tessera/ops/detail/support.h"
#include "tessera/ops/factories.h"

namespace tessera::nn {

using namespace detail;

void Optimizer::add_slots(const std::vector<DTensor>& parameters, int moments) {
  std::unordered_set<const TensorState*> seen;
  for (const Slot& slot : slots_) seen.insert(&state_of(slot.parameter));
  std::vector<Slot> added;
  for (const DTensor& parameter : parameters) {
    if (!parameter.needs_grad() || !parameter.is_leaf() || !parameter.layout().pending().empty()) {
      fail("{}: parameter {}, {}, must be a leaf with requires_grad() and no Partial", name_,
           added.size(), parameter.layout());
    }
    if (!seen.insert(&state_of(parameter)).second) {
      fail("{}: parameter {} stands twice; list a tied weight once", name_, added.size());
    }
    Slot& slot = added.emplace_back(Slot{parameter, groups_, {}});
    for (int i = 0; i < moments; ++i) {
      slot.moments.push_back(zeros_like(parameter, {.dtype = compute_type(parameter.dtype())}));
    }
  }
  slots_.insert(slots_.end(), added.begin(), added.end());
  ++groups_;
  note_uses();
  emit(&EventSink::on_optimizer, false);
}

void Optimizer::note_uses() const {
  if (!is_watched()) return;
  for (const Slot& slot : slots_) {
    const Node* leaf = state_of(slot.parameter).history.node.get();
    note_use(UseEvent::Use::parameter, slot.parameter, leaf);
    for (const DTensor& moment : slot.moments) note_use(UseEvent::Use::optimizer, moment, leaf);
  }
}

void Optimizer::step(double lr_factor) {
  check_options();
  if (!std::isfinite(lr_factor) || lr_factor < 0) {
    fail("{}: the factor of the rate is {}; it must be finite and 0 or more", name_, lr_factor);
  }
  const ModuleScope scope("(optimizer)");
  std::vector<DTensor> parameters;
  parameters.reserve(slots_.size());
  for (const Slot& slot : slots_) parameters.push_back(slot.parameter);
  reduce_gradients(parameters);

  std::vector<std::vector<Update>> updates(groups_);
  std::vector<std::pair<Tensor, Tensor>> narrowed;
  for (Slot& slot : slots_) {
    const DTensor grad = slot.parameter.grad();
    if (!grad.defined()) continue;
    ++slot.steps;
    const Tensor& shard = writable_shard(slot.parameter);
    if (kernels(shard) == nullptr || !slot.parameter.mesh().is_member()) continue;
    const DType wide = compute_type(shard.dtype());
    Update& update = updates[slot.group].emplace_back(
        Update{shard.to(wide), state_of(grad).shard.to(wide).contiguous(), {}, slot.steps});
    for (DTensor& moment : slot.moments) update.moments.push_back(writable_shard(moment));
    if (wide != shard.dtype()) narrowed.emplace_back(update.parameter, shard);
  }
  for (int group = 0; group < groups_; ++group) {
    if (!updates[group].empty()) update(group, updates[group], lr_factor);
  }
  for (const auto& [wide, shard] : narrowed) kernels(shard)->copy(wide, shard);
  for (const DTensor& parameter : parameters) watch_replicas(name_, parameter);
  note_uses();
  emit(&EventSink::on_optimizer, true);
}

void Optimizer::zero_grad() const {
  for (const Slot& slot : slots_) slot.parameter.zero_grad();
}

}  // namespace tessera::nn
