#include "tessera/nn/detail/gatherer.h"

#include "tessera/base/detail/format.h"
#include "tessera/base/detail/scoped.h"
#include "tessera/base/rank_context.h"
#include "tessera/dtensor/detail/recipe.h"
#include "tessera/dtensor/detail/route.h"
#include "tessera/dtensor/detail/stages.h"
#include "tessera/dtensor/grad_mode.h"
#include "tessera/nn/detail/kept_weights.h"

namespace tessera::detail {

namespace {

constexpr std::string_view kName = "fully_shard";

/// This rank's part of what is gathered. Cuts for the optimizer that lie inside those are undone
/// once for each step.
DTensor part_to_gather(ParameterState& parameter, bool stays_whole) {
  const DTensor& stored = parameter.stored;
  // An in-place op in strict mode may have left the stored tensor pending.
  const Layout own = stored.layout().with_pending(used_layout_of(parameter).pending());
  if (stays_whole || parameter.optimizer_dims.empty()) {
    return wrap(shard_in(kName, stored, own), parameter.mesh, own);
  }
  DTensor& part = parameter.unsharded;
  if (!part.defined() || state_of(part).version != state_of(stored).version ||
      part.dtype() != parameter.used_dtype()) {
    const DTensor narrow =
        wrap(shard_in(kName, stored, own).to(parameter.used_dtype()), parameter.mesh, own);
    part = moved(kName, narrow, parameter.mesh, parameter.layout_without(parameter.optimizer_dims));
    state_of(part).version = state_of(stored).version;
  }
  return part;
}

}  // namespace

void Gatherer::add_unit(const std::vector<nn::Parameter>& parameters) {
  const auto index = static_cast<int>(units_.size());
  if (index > 0) units_.back().next = index;
  Unit& unit = units_.emplace_back(Unit{.previous = index - 1});
  const auto release = [weak = weak_from_this(), index] {
    const std::shared_ptr<Gatherer> self = weak.lock();
    if (self && self->current_ && self->current_->unit == index) self->current_.reset();
  };
  unit.gradients = std::make_shared<const GradientUnit>(GradientUnit{release});
  for (const nn::Parameter& parameter : parameters) {
    const std::shared_ptr<ParameterState>& state = ParameterState::of(parameter);
    state->gatherer = shared_from_this();
    state->unit = index;
    state->place = static_cast<int>(unit.members.size());
    unit.members.push_back(state);
  }
}

DTensor Gatherer::use(const ParameterState& parameter) {
  DTensor x = whole(parameter);
  adopt_as_used(parameter, x);
  const int64_t version = state_of(x).version;
  if (!is_grad_enabled()) return x;
  const Unit& unit = units_[parameter.unit];
  const auto gather_again = [owner = unit.members[parameter.place].lock(), version] {
    if (state_of(owner->stored).version != version) {
      fail(
          "backward: a fully sharded parameter of shape {} has changed since the forward pass; "
          "step the optimizer after backward",
          owner->shape);
    }
    return owner->gatherer->whole(*owner);
  };
  state_of(x).recipe = std::make_shared<const Recipe>(Recipe{gather_again, unit.was_saved});
  return x;
}

bool Gatherer::serves(const std::optional<Gathered>& gathered, const ParameterState& parameter) {
  return gathered && gathered->unit == parameter.unit && gathered->entries[parameter.place] >= 0 &&
         gathered->versions[parameter.place] == state_of(parameter.stored).version &&
         gathered->dtype == parameter.used_dtype();
}

DTensor Gatherer::whole(const ParameterState& parameter) {
  if (!serves(current_, parameter)) switch_to(parameter);
  const int entry = current_->entries[parameter.place];
  return wrap(current_->shards[entry], parameter.mesh, current_->layouts[entry]);
}

void Gatherer::switch_to(const ParameterState& parameter) {
  RankContext& context = RankContext::current();
  const Scoped<std::string_view> serving(context.current_op, kName);
  const bool in_backward = context.state<Recording>().in_backward;
  const int unit = parameter.unit;
  if (!in_backward && last_forward_ != unit) {
    if (last_forward_ >= 0) units_[last_forward_].next = unit;
    units_[unit].previous = last_forward_;
  }
  last_forward_ = in_backward ? -1 : unit;

  current_.reset();
  if (!serves(coming_, parameter)) {
    if (coming_) coming_->work.wait();
    coming_.reset();
    coming_ = start(parameter);
  }
  current_ = std::exchange(coming_, std::nullopt);
  current_->shards = current_->flat.coarse_shards(current_->work.wait());
  const int expected = expected_after(unit, in_backward);
  if (const auto first = expected >= 0 ? worth_prefetching(expected) : nullptr)
    coming_ = start(*first);
}

std::shared_ptr<ParameterState> Gatherer::worth_prefetching(int unit) const {
  for (const std::weak_ptr<ParameterState>& weak : units_[unit].members) {
    std::shared_ptr<ParameterState> member = weak.lock();
    if (!member || !member->stored.defined()) continue;
    const StageTag* stage = stage_of(member->mesh);
    const bool is_elsewhere =
        stage && (!member->mesh.is_member() || Staging::current().passes_through(*stage));
    return is_elsewhere || KeptWeights::is_current(*member) ? nullptr : member;
  }
  return nullptr;
}

int Gatherer::expected_after(int unit, bool in_backward) const {
  if (!in_backward) return units_[unit].next;
  // Backward needs only the units that something has saved; an embedding is not.
  int earlier = units_[unit].previous;
  for (size_t tried = 0; earlier >= 0 && earlier != unit && tried < units_.size(); ++tried) {
    if (*units_[earlier].was_saved) return earlier;
    earlier = units_[earlier].previous;
  }
  return -1;
}

/// One collective has one mesh and one dtype, so it serves the members that are like `first`.
Gatherer::Gathered Gatherer::start(const ParameterState& first) const {
  const PassingThrough uncounted(first.mesh);
  MeshDimSet dims;
  for (const std::string& name : dims_) dims |= MeshDimSet::of(first.mesh.dim(name));
  Gathered gathered{first.unit, FlatBucket(first.mesh, dims), Work(), first.used_dtype()};
  std::vector<Tensor> shards;
  for (const std::weak_ptr<ParameterState>& weak : units_[first.unit].members) {
    const std::shared_ptr<ParameterState> member = weak.lock();
    const bool joins = member && member->stored.defined() &&
                       member->used_dtype() == gathered.dtype &&
                       stage_of(member->mesh) == stage_of(first.mesh);
    gathered.entries.push_back(joins ? static_cast<int>(shards.size()) : -1);
    gathered.versions.push_back(joins ? state_of(member->stored).version : 0);
    if (!joins) continue;
    const DTensor part = part_to_gather(*member, stays_whole_);
    gathered.flat.add(gathered.layouts.emplace_back(used_layout_of(*member)), part.layout());
    shards.push_back(state_of(part).shard);
  }
  gathered.work = gathered.flat.all_gather(FlatBucket::pack(std::move(shards), gathered.dtype));
  return gathered;
}

const Layout& used_layout_of(ParameterState& parameter) {
  if (!parameter.used_layout) {
    std::vector<std::string> dims = parameter.optimizer_dims;
    if (const Gatherer* gatherer = parameter.gatherer.get()) {
      dims.insert(dims.end(), gatherer->dims().begin(), gatherer->dims().end());
    }
    parameter.used_layout = parameter.layout_without(dims);
  }
  return *parameter.used_layout;
}

}  // namespace tessera::detail
