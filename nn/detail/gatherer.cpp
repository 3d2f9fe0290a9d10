#include "tessera/nn/detail/gatherer.h"

#include "tessera/base/detail/format.h"
#include "tessera/base/detail/scoped.h"
#include "tessera/base/rank_context.h"
#include "tessera/dtensor/detail/built_in.h"
#include "tessera/dtensor/detail/recipe.h"
#include "tessera/dtensor/detail/route.h"
#include "tessera/dtensor/grad_mode.h"
#include "tessera/ops/unary.h"

namespace tessera::detail {

namespace {

constexpr std::string_view kName = "fully_shard";

struct UsedAs {
  DType dtype;

  void describe(AttributeWriter& writer) const { writer.for_kernel("dtype", dtype); }
};

/// A replay only converts the parameter, and leaves gathering to the ops that use it.
const BuiltIn<UsedAs> kGather({.name = kName,
                               .gradient = pass_gradient,
                               .uses = uses_nothing(),
                               .composition = [](const Tensors& x, const UsedAs& a) -> Tensors {
                                 return {to(x[0], a.dtype)};
                               }},
                              {.role = Role::view});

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
  const DTensor& stored = parameter.stored;
  if (should_record({stored}))
    state_of(stored).history.node->unit = units_[parameter.unit].gradients;
  kGather.adopt({stored}, {x.dtype()}, x);
  const int64_t version = state_of(stored).version;
  state_of(x).version = version;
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
  return wrap(current_->shards[entry], mesh_, current_->layouts[entry]);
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
    coming_ = start(unit, parameter.used_dtype());
  }
  current_ = std::exchange(coming_, std::nullopt);
  current_->shards = current_->flat.coarse_shards(current_->work.wait());
  if (const int expected = expected_after(unit, in_backward); expected >= 0) {
    coming_ = start(expected, {});
  }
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

/// One collective has one dtype: `dtype`, or that of the unit's first parameter.
std::optional<Gatherer::Gathered> Gatherer::start(int unit, std::optional<DType> dtype) const {
  Gathered gathered{unit, FlatBucket(mesh_, dims_), Work()};
  std::vector<Tensor> shards;
  for (const std::weak_ptr<ParameterState>& weak : units_[unit].members) {
    const std::shared_ptr<ParameterState> member = weak.lock();
    const bool has_value = member && member->stored.defined();
    if (has_value && !dtype) dtype = member->used_dtype();
    const bool joins = has_value && member->used_dtype() == dtype;
    gathered.entries.push_back(joins ? static_cast<int>(shards.size()) : -1);
    gathered.versions.push_back(joins ? state_of(member->stored).version : 0);
    if (!joins) continue;
    Placements coarse = member->placements;
    coarse[dims_.list()[0]] = Replicate();
    const Layout& whole = gathered.layouts.emplace_back(member->shape, mesh_.shape(), coarse);
    // An in-place op in strict mode may have left the stored tensor pending.
    const Layout fine = member->stored.layout().with_pending(whole.pending());
    gathered.flat.add(whole, fine);
    shards.push_back(shard_in(kName, member->stored, fine));
  }
  if (!dtype) return std::nullopt;
  gathered.dtype = *dtype;
  gathered.work = gathered.flat.all_gather(FlatBucket::pack(std::move(shards), *dtype));
  return gathered;
}

}  // namespace tessera::detail
