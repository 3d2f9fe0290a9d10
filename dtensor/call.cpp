#include "tessera/base/detail/events.h"
#include "tessera/base/detail/format.h"
#include "tessera/base/detail/hash.h"
#include "tessera/dtensor/detail/capturing.h"
#include "tessera/dtensor/detail/engine_mode.h"
#include "tessera/dtensor/detail/halo.h"
#include "tessera/dtensor/detail/op_plan.h"
#include "tessera/dtensor/detail/tensor_state.h"
#include "tessera/dtensor/op.h"

namespace tessera {
namespace {

using namespace detail;

/// Whether running `of_totals` and making its results pending gives what `of_terms` would.
bool stands_in_for(const OpPlan& of_totals, const OpPlan& of_terms) {
  const auto leads_to = [](const Layout& total, const Layout& terms) {
    return total == terms || total == terms.reduced();
  };
  return !of_totals.chosen.communicates &&
         std::ranges::equal(of_totals.chosen.results, of_terms.chosen.results, leads_to);
}

std::shared_ptr<const OpPlan> plan_by_hand(const Op& op, const Operands& operands,
                                           const Attributes& attributes) {
  refuse_capture(op.name(), "it is written with Call; define it as an OpDefinition");
  check_defined(op.name(), operands);
  std::shared_ptr<const OpPlan> plan = plan_for({&op}, operands, attributes);
  for (const DTensor* x : operands) note_raw_read(*x);
  return plan;
}

}  // namespace

Call::Call(const Op& op, const Operands& operands, const Attributes& attributes)
    : Call(plan_by_hand(op, operands, attributes), operands) {}

[[gnu::flatten]] Call::Call(std::shared_ptr<const OpPlan> plan, const Operands& operands)
    : plan_(std::move(plan)) {
  provenance_.reduced_layouts = plan_->reduced_layouts;
  for (const DTensor* x : operands) {
    const TensorState& state = state_of(*x);
    provenance_.part_since_seeding =
        std::max(provenance_.part_since_seeding, state.provenance.part_since_seeding);
    // Another slice may have come to its operand in another way.
    if (state.provenance.reduced_layouts != 0 && state.mesh == plan_->mesh) {
      provenance_.reduced_layouts =
          mix(provenance_.reduced_layouts, state.provenance.reduced_layouts);
    }
  }
  std::unique_ptr<Operands> totals;
  if (plan_->strict && is_strict()) [[unlikely]] {
    totals = std::make_unique<Operands>(operands);
    use_remembered_totals(*totals);
    const std::span routes(plan_->routes);
    refuse_communication(plan_->call.op,
                         routes.first(std::min(routes.size(), plan_->chosen.strict_operands)));
  }
  if (is_watched()) emit(&EventSink::on_op, {this, plan_->call.op, plan_->mesh.is_member()});

  const Operands& sources = totals ? *totals : operands;
  for (int i = 0; i < sources.size(); ++i) {
    if (!plan_->moves_operands || !plan_->routes[i]) {
      shards_.push_back(&state_of(*sources[i]).shard);
      continue;
    }
    // Never reallocated, so that the addresses last. One more place is for `target`.
    moved_.reserve(sources.size() + 1);
    shards_.push_back(
        &moved_.emplace_back(shard_in(plan_->call.op, *sources[i], plan_->routes[i])));
  }
  // The library's kernels read their windows themselves, a tile at a time.
  if (!plan_->halos.empty() && !plan_->op.is_built_in) [[unlikely]] {
    assemble_windows();
  }
}

[[gnu::noinline]] void Call::assemble_windows() {
  moved_.reserve(shards_.size() + 1);
  for (int i = 0, moves = 0; i < shards_.size(); ++i) {
    Tensor* place = plan_->routes[i] ? &moved_[moves++] : nullptr;
    const Halo* halo = plan_->halos[i].get();
    if (halo == nullptr) continue;
    const Tensor window = halo->read(halo->fetch(plan_->call.op, *shards_[i]), halo->window());
    shards_[i] = place ? &(*place = window) : &moved_.emplace_back(window);
  }
}

// In strict mode, a program that has read a pending tensor may go on with it. The results keep the
// layouts that the terms would give. Where that cannot be, the totals are used only in place of an
// error, and only on a whole mesh, whose ranks have all read the same.
[[gnu::noinline]] void Call::use_remembered_totals(Operands& operands) {
  const std::optional<Operands> totals = with_remembered_totals(operands);
  if (!totals) return;
  std::shared_ptr<const OpPlan> of_totals = plan_for(plan_->op, *totals, plan_->call.attributes);
  if (stands_in_for(*of_totals, *plan_)) {
    plan_of_terms_ = plan_;
  } else if (!plan_->chosen.communicates || has_pending_on_slice(operands)) {
    return;
  }
  plan_ = std::move(of_totals);
  operands = *totals;
}

Call::~Call() { emit(&EventSink::on_op_end, this); }

Runs Call::indices(Rule::Factor factor) const {
  return plan_->chosen.factors.at(factor).indices(grid_of(plan_->mesh).at);
}

int Call::results() const { return static_cast<int>(plan_->results.size()); }

const Shape& Call::shape(int result) const { return plan_->results.at(result).shape; }

DType Call::dtype(int result) const { return plan_->results.at(result).dtype; }

Device Call::device() const { return plan_->device; }

Tensor Call::empty(int result) const {
  // Planning has checked the shape.
  const OpPlan::Result& own = plan_->results.at(result);
  return {Storage(numel(own.shape) * item_size(own.dtype), plan_->device), own.shape, own.dtype};
}

const Layout& Call::layout(int result) const { return plan_->results.at(result).layout; }

const Signature& Call::signature() const { return plan_->call; }

Tensor& Call::target() const {
  if (target_ == shards_[0]) return *target_;
  return plan_->routes[0] ? moved_[0] : moved_.emplace_back(*shards_[0]);
}

DTensor Call::wrap(Tensor shard, int result) const {
  return wrap_checked(std::move(shard), result);
}

[[gnu::flatten]] DTensor Call::wrap_checked(Tensor&& shard, int result) const {
  if (shard.shape() != shape(result) || shard.dtype() != dtype(result) ||
      shard.device() != device() || !shard.defined()) {
    fail("{}: its kernel made {}{} on {}, but its rule gives this rank {}{} on {}", plan_->call.op,
         shard.dtype(), shard.shape(), shard.device(), dtype(result), shape(result), device());
  }
  if (!plan_->halos.empty() && plan_->halos[shards_.size() + result]) [[unlikely]] {
    shard = plan_->halos[shards_.size() + result]->send_back(plan_->call.op, shard);
  }
  DTensor y = TensorState::make(std::move(shard), plan_->mesh, layout(result));
  if (plan_of_terms_) y = made_pending(y, plan_of_terms_->chosen.results[result]);
  Provenance& provenance = state_of(y).provenance = provenance_;
  // No collective will come for a replica, and ranks may use one in ways of their own.
  if (provenance.reduced_layouts != 0 && y.layout().cut_dims().empty() &&
      y.layout().pending().empty()) {
    provenance.reduced_layouts = 0;
  }
  return y;
}

}  // namespace tessera
