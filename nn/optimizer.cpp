#include "tessera/nn/optimizer.h"

#include <algorithm>
#include <cmath>
#include <unordered_set>

#include "tessera/autograd/backward.h"
#include "tessera/dtensor/detail/recipe.h"
#include "tessera/dtensor/detail/route.h"
#include "tessera/dtensor/detail/row_gradient.h"
#include "tessera/dtensor/detail/uses.h"
#include "tessera/dtensor/grad_mode.h"
#include "tessera/dtensor/replicas.h"
#include "tessera/nn/module.h"
#include "tessera/ops/detail/support.h"
#include "tessera/ops/factories.h"
#include "tessera/ops/unary.h"

namespace tessera::nn {

using namespace detail;

namespace {

using LiveOptimizers = std::vector<std::weak_ptr<const Optimizer*>>;

constexpr std::string_view kRemedy =
    "call add_parameters in the constructor, and override update_parameter";

/// A new tensor with the values of `x` in `layout`, in float32 or wider.
DTensor widened(std::string_view op, const DTensor& x, const Layout& layout) {
  return to(wrap(shard_in(op, x, layout), x.mesh(), layout), compute_type(x.dtype()));
}

/// Shapes and dtypes, which a checkpoint needs to stay as they are.
std::string describe_tensors(const std::vector<DTensor>& tensors) {
  std::vector<std::string> types;
  types.reserve(tensors.size());
  for (const DTensor& x : tensors)
    types.push_back(x.defined() ? text("{}{}", x.dtype(), x.shape()) : "undefined");
  return text("({})", join(types));
}

/// Gives `x` the values of `result`, and keeps its layout.
void store(DTensor& x, const DTensor& result) {
  assign(x, to(result.redistribute(x.mesh(), x.layout().reduced()), x.dtype()));
}

/// Copies of the parameters and moments in `updates`.
std::vector<Tensor> copies_of(const std::vector<std::vector<Update>>& updates) {
  std::vector<Tensor> copies;
  for (const std::vector<Update>& group : updates) {
    for (const Update& update : group) {
      copies.push_back(update.parameter.clone());
      for (const Tensor& moment : update.moments) copies.push_back(moment.clone());
    }
  }
  return copies;
}

bool has_nonzero_gradient(const std::vector<std::vector<Update>>& updates) {
  for (const std::vector<Update>& group : updates) {
    for (const Update& update : group) {
      const auto is_nonzero = [](double x) { return x != 0; };
      if (std::ranges::any_of(update.grad.to_vector<double>(), is_nonzero)) return true;
    }
  }
  return false;
}

}  // namespace

Optimizer::Optimizer(std::string name)
    : name_(std::move(name)), self_(std::make_shared<const Optimizer*>(this)) {
  auto& live = RankContext::current().state<LiveOptimizers>();
  std::erase_if(live, [](const auto& optimizer) { return optimizer.expired(); });
  live.push_back(self_);
}

std::vector<Optimizer::Slot> Optimizer::checked_slots(
    const std::vector<DTensor>& parameters) const {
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
    added.push_back({parameter, static_cast<int>(initializers_.size()), {}});
  }
  return added;
}

void Optimizer::add_parameters(const std::vector<DTensor>& parameters,
                               const StateInitializer& initial_state) {
  const StateInitializer initialize =
      initial_state ? initial_state : [](const DTensor&) { return std::vector<DTensor>(); };
  const NoGrad unrecorded;
  std::vector<Slot> added = checked_slots(parameters);
  for (Slot& slot : added) {
    const DTensor& parameter = slot.parameter;
    for (const DTensor& x : initialize(widened(name_, parameter, parameter.layout().reduced()))) {
      if (!x.defined())
        fail("{}: the state of a parameter of shape {} has an undefined tensor; leave it out",
             name_, parameter.shape());
      slot.moments.push_back(zeros_view(x.mesh(), x.layout().reduced(), x.dtype()));
    }
  }
  append_group(added, initialize);
}

void Optimizer::add_slots(const std::vector<DTensor>& parameters, int moments) {
  std::vector<Slot> added = checked_slots(parameters);
  for (Slot& slot : added) {
    const DTensor& parameter = slot.parameter;
    const DType wide = compute_type(parameter.dtype());
    for (int i = 0; i < moments; ++i) {
      // Those of a frozen parameter take no memory until they are written to.
      slot.moments.push_back(parameter.needs_grad()
                                 ? zeros_like(parameter, {.dtype = wide})
                                 : zeros_view(parameter.mesh(), parameter.layout(), wide));
    }
  }
  append_group(added, {});
}

void Optimizer::append_group(const std::vector<Slot>& slots, StateInitializer initial_state) {
  slots_.insert(slots_.end(), slots.begin(), slots.end());
  initializers_.push_back(std::move(initial_state));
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
  if (initializers_.empty() && slots_.empty())
    fail("{}: it was given no parameters; {}", name_, kRemedy);
  if (!std::isfinite(lr_factor) || lr_factor < 0) {
    fail("{}: the factor of the rate is {}; it must be finite and 0 or more", name_, lr_factor);
  }
  const ModuleScope scope("(optimizer)");
  std::vector<DTensor> parameters;
  parameters.reserve(slots_.size());
  for (const Slot& slot : slots_) parameters.push_back(slot.parameter);
  reduce_gradients(parameters);
  step_with_kernels(lr_factor);
  for (Slot& slot : slots_) {
    if (initializers_.at(slot.group) &&
        (rows_of_gradient(slot.parameter) != nullptr || slot.parameter.grad().defined())) {
      step_with_ops(slot, lr_factor);
    }
  }
  for (const DTensor& parameter : parameters) watch_replicas(name_, parameter);
  note_uses();
  emit(&EventSink::on_optimizer, true);
}

void Optimizer::step_with_ops(Slot& slot, double lr_factor) {
  const NoGrad unrecorded;
  DTensor& parameter = slot.parameter;
  const Layout layout = parameter.layout().reduced();
  const auto keep_state = [&](const std::vector<DTensor>& state) {
    const auto fits = [](const DTensor& x, const DTensor& kept) {
      return x.defined() && x.shape() == kept.shape() && x.dtype() == kept.dtype();
    };
    if (!std::ranges::equal(state, slot.moments, fits)) {
      fail(
          "{}: the state of a parameter of shape {} was made as {}, and is now {}; keep its shapes "
          "and dtypes, or it could not be loaded",
          name_, parameter.shape(), describe_tensors(slot.moments), describe_tensors(state));
    }
    for (size_t i = 0; i < state.size(); ++i) store(slot.moments[i], state[i]);
  };
  if (slot.steps == 0) keep_state(initializers_[slot.group](widened(name_, parameter, layout)));
  if (update_sparse_rows(slot, lr_factor)) return void(++slot.steps);
  const DTensor value = widened(name_, parameter, layout);

  // The subclass gets tensors of its own, so an error leaves the slot whole.
  std::vector<DTensor> state;
  state.reserve(slot.moments.size());
  for (const DTensor& moment : slot.moments) state.push_back(moment.detach());
  const int64_t version = state_of(parameter).version;
  const DTensor next = update_parameter({value, widened(name_, parameter.grad(), layout), state,
                                         slot.steps + 1, slot.group, lr_factor});
  if (state_of(parameter).version != version) {
    fail("{}: update_parameter wrote to the parameter of shape {}; return its next value instead",
         name_, parameter.shape());
  }
  if (!next.defined() || next.shape() != parameter.shape()) {
    fail("{}: update_parameter returned {} for a parameter of shape {}; return its next value",
         name_, describe_tensors({next}), parameter.shape());
  }
  keep_state(state);
  store(parameter, next);
  ++slot.steps;
}

DTensor Optimizer::update_parameter(const ParameterStep& /*step*/) {
  fail("{}: it calls add_parameters, so it must override update_parameter", name_);
}

void Optimizer::update(int /*group*/, const std::vector<Update>& /*updates*/,
                       double /*lr_factor*/) const {
  fail("{}: add_slots is for fused kernels; {}", name_, kRemedy);
}

void Optimizer::step_with_kernels(double lr_factor) {
  std::vector<std::vector<Update>> updates(initializers_.size());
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
    if (initializers_.at(slot.group)) continue;
    const DTensor grad = slot.parameter.grad();
    if (!grad.defined()) continue;
    ++slot.steps;
    const Tensor gradient = shard_in(name_, grad, slot.parameter.layout().reduced());
    const Tensor shard = writable(slot.parameter);
    std::vector<Tensor> moments;
    moments.reserve(slot.moments.size());
    for (DTensor& moment : slot.moments) moments.push_back(writable(moment));
    if (kernels(shard) == nullptr || !slot.parameter.mesh().is_member()) continue;
    const DType wide = compute_type(shard.dtype());
    const Update& update = updates[slot.group].emplace_back(
        Update{shard.to(wide), gradient.to(wide).contiguous(), std::move(moments), slot.steps});
    if (wide != shard.dtype()) narrowed.emplace_back(update.parameter, shard);
  }
  // A subclass that writes to a copy of an update's tensor changes only that copy. So its steps
  // are watched, until one has changed something.
  const std::vector<Tensor> before =
      update_has_effect_ ? std::vector<Tensor>() : copies_of(updates);
  const int64_t last_write = next_write();
  for (int group = 0; group < std::ssize(updates); ++group) {
    if (!updates[group].empty()) update(group, updates[group], lr_factor);
  }
  const auto was_written = [&](const DTensor& x) { return state_of(x).version > last_write; };
  if (!before.empty() && before[0].device() != Device::meta) {
    update_has_effect_ =
        std::ranges::any_of(slots_, was_written, &Slot::parameter) ||
        !std::ranges::equal(before, copies_of(updates),
                            [](const Tensor& a, const Tensor& b) { return identical(a, b); });
    if (!update_has_effect_ && lr_factor > 0 && has_nonzero_gradient(updates)) {
      fail(
          "{}: its update changed no parameter and no moment, since writing to a Tensor changes "
          "only that copy; {}",
          name_, kRemedy);
    }
  }
  for (const auto& [wide, shard] : narrowed) kernels(shard)->copy(wide, shard);
  const NoGrad unrecorded;
  for (auto& [x, total] : totals) {
    if (!was_written(x)) assign(x, total);
  }
}

void Optimizer::zero_grad() const {
  for (const Slot& slot : slots_) slot.parameter.zero_grad();
}

}  // namespace tessera::nn

bool tessera::detail::is_optimized(const DTensor& x) {
  const auto is_x = [&](const nn::Optimizer::Slot& slot) {
    return &state_of(slot.parameter) == &state_of(x);
  };
  return std::ranges::any_of(RankContext::current().state<nn::LiveOptimizers>(),
                             [&](const auto& weak) {
                               const auto optimizer = weak.lock();
                               return optimizer && std::ranges::any_of((*optimizer)->slots(), is_x);
                             });
}
