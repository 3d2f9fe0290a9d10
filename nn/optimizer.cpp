#include "tessera/nn/optimizer.h"

#include <cmath>
#include <unordered_set>

#include "tessera/autograd/backward.h"
#include "tessera/dtensor/detail/route.h"
#include "tessera/dtensor/detail/uses.h"
#include "tessera/dtensor/grad_mode.h"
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
    if (!parameter.is_leaf() || !is_floating(parameter.dtype())) {
      fail(
          "{}: parameter {}, {}{}, must be a leaf of a floating dtype; pass the tensor that is "
          "stored",
          name_, added.size(), parameter.dtype(), parameter.shape());
    }
    if (!seen.insert(&state_of(parameter)).second) {
      fail("{}: parameter {} stands twice; list a tied weight once", name_, added.size());
    }
    Slot& slot = added.emplace_back(Slot{parameter, groups_, {}});
    const DType wide = compute_type(parameter.dtype());
    for (int i = 0; i < moments; ++i) {
      // Those of a frozen parameter take no memory until they are written to.
      slot.moments.push_back(parameter.needs_grad()
                                 ? zeros_like(parameter, {.dtype = wide})
                                 : zeros_view(parameter.mesh(), parameter.layout(), wide));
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
    if (leaf == nullptr && slot.steps == 0) continue;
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
  // A kernel needs values and not terms. So a pending tensor is reduced, updated and assigned back.
  std::vector<std::pair<DTensor, DTensor>> totals;
  const auto writable = [&](DTensor& x) {
    if (x.layout().pending().empty()) return writable_shard(x);
    const Layout layout = x.layout().reduced();
    return writable_shard(
        totals.emplace_back(x, wrap(shard_in(name_, x, layout), x.mesh(), layout)).second);
  };
  for (Slot& slot : slots_) {
    const DTensor grad = slot.parameter.grad();
    if (!grad.defined()) continue;
    ++slot.steps;
    const Tensor slope = shard_in(name_, grad, slot.parameter.layout().reduced());
    const Tensor shard = writable(slot.parameter);
    std::vector<Tensor> moments;
    moments.reserve(slot.moments.size());
    for (DTensor& moment : slot.moments) moments.push_back(writable(moment));
    if (kernels(shard) == nullptr || !slot.parameter.mesh().is_member()) continue;
    const DType wide = compute_type(shard.dtype());
    const Update& update = updates[slot.group].emplace_back(
        Update{shard.to(wide), slope.to(wide).contiguous(), std::move(moments), slot.steps});
    if (wide != shard.dtype()) narrowed.emplace_back(update.parameter, shard);
  }
  for (int group = 0; group < groups_; ++group) {
    if (!updates[group].empty()) update(group, updates[group], lr_factor);
  }
  for (const auto& [wide, shard] : narrowed) kernels(shard)->copy(wide, shard);
  const NoGrad unrecorded;
  for (auto& [x, total] : totals) assign(x, total);
  for (const DTensor& parameter : parameters) watch_replicas(name_, parameter);
  note_uses();
  emit(&EventSink::on_optimizer, true);
}

void Optimizer::zero_grad() const {
  for (const Slot& slot : slots_) slot.parameter.zero_grad();
}

}  // namespace tessera::nn
