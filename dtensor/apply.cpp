// An op's way: look up the plan, run the kernel or the composition, and tell capture and autograd.

#include "tessera/base/detail/format.h"
#include "tessera/dtensor/detail/built_in.h"
#include "tessera/dtensor/detail/capturing.h"
#include "tessera/dtensor/detail/composition.h"
#include "tessera/dtensor/detail/engine_mode.h"
#include "tessera/dtensor/detail/layout_ops.h"
#include "tessera/dtensor/detail/op_plan.h"
#include "tessera/dtensor/detail/recorded_op.h"
#include "tessera/dtensor/detail/site.h"
#include "tessera/dtensor/detail/stages.h"
#include "tessera/dtensor/grad_mode.h"

namespace tessera::detail {

/// One application of an op, from its operands to its results. The steps that every op takes are
/// inlined, since calling them would cost a small op a twentieth of its time.
class AnyOp::Application {
 public:
  [[gnu::always_inline]] Application(const AnyOp& op, const Operands& operands,
                                     const void* attributes)
      : op_(op), parts_(op.parts_), operands_(operands), attributes_(attributes) {
    RankContext& context = RankContext::current();
    check_defined(parts_.name, operands);
    int position = 0;
    for (const DTensor* x : operands) {
      const TensorState& state = state_of(*x);
      remembers_ |= state.reduced.defined();
      if (state.site) site_ = state.site.get();
      spans_stages_ |= stage_of(state.mesh) != stage_of(state_of(*operands[0]).mesh);
      records_ |= position++ != parts_.traits.layout_operand && state.history.node;
    }
    records_ = records_ && context.grad_enabled;
    recording_ = &context.state<Recording>();
    capture_ = recording_->capture;
  }

  /// Whether the operands may have to come to one stage of a pipeline first.
  bool spans_stages() const { return spans_stages_ && parts_.traits.role != Role::redistribution; }

  /// The site of an operand, if a plan is to steer the op.
  const Site* steering_site() const { return site_ && recording_->steers() ? site_ : nullptr; }

  /// Without a gradient of its own, an op is differentiated step by step.
  bool is_recorded_in_steps() const {
    return records_ && !parts_.has_gradient && parts_.has_composition;
  }

  std::vector<DTensor> run_steps() const {
    const Composition steps(parts_.name);
    std::vector<DTensor> operands;
    operands.reserve(operands_.size());
    for (const DTensor* x : operands_) operands.push_back(*x);
    std::vector<DTensor> results = op_.composition(operands, attributes_);
    if (results.empty()) fail("{}: its composition has no results", parts_.name);
    if (parts_.rule && !parts_.traits.is_built_in) check_against_rule(results);
    return results;
  }

  /// The composition with its own history. A result is never an operand itself.
  std::vector<DTensor> run_recorded_steps() const {
    std::vector<DTensor> results = run_steps();
    for (DTensor& y : results) {
      if (TensorState::handles(y) > 1) y = laid_out_like(parts_.name, y, y, true);
    }
    return results;
  }

  /// The composition as one op, whose results are new tensors without a history.
  std::vector<DTensor> run_composition() const {
    const NoGrad unrecorded;
    const Uncaptured as_one_node;
    std::vector<DTensor> results = run_steps();
    for (DTensor& y : results) {
      if (TensorState::handles(y) > 1) y = y.detach();
    }
    return results;
  }

  [[gnu::always_inline]] OpShards run_kernel(const Call& call) const {
    if (recording_->kernel_runner) [[unlikely]] {
      return run_through_recomputation(call);
    }
    return run_own_kernel(call);
  }

  [[gnu::noinline]] OpShards run_through_recomputation(const Call& call) const {
    return recording_->kernel_runner(call, parts_.traits.is_costly(),
                                     [&] { return run_own_kernel(call); });
  }

  [[gnu::always_inline]] OpShards run_own_kernel(const Call& call) const {
    return parts_.traits.is_built_in ? op_.kernel(call, attributes_) : run_users_kernel(call);
  }

  [[gnu::noinline]] OpShards run_users_kernel(const Call& call) const {
    std::vector<Tensor> shards;
    if (call.device() == Device::meta) {
      for (int i = 0; i < call.results(); ++i) shards.push_back(call.empty(i));
      return shards;
    }
    const Uncaptured as_one_node;
    OpShards made = op_.kernel(call, attributes_);
    if (made.size() != call.results()) {
      fail("{}: its kernel made {} results, but its rule has {}", parts_.name, made.size(),
           call.results());
    }
    for (int i = 0; i < made.size(); ++i) made[i] = made[i].to(call.device());
    return made;
  }

  /// Comes before the op runs, which may change its first operand.
  [[gnu::always_inline]] void capture_operands() {
    if (capture_ == nullptr) return;
    for (const DTensor* x : operands_) captured_.push_back(capture_->use(parts_.name, *x));
  }

  [[gnu::always_inline]] void finish(std::span<const DTensor> results, const Call* call) {
    if (capture_) capture_->add(op_, attributes_, std::move(captured_), results);
    if (call != nullptr && is_view_or_cast() && state_of(*operands_[0]).recipe) {
      inherit_recipe(results);
    }
    if (call != nullptr && remembers_) inherit_totals(results, call->plan());
    if (records_) RecordedOp::record(op_, attributes_, operands_, results, call);
  }

 private:
  /// Layouts decide whether a user's kernel or composition runs, so both must give the same types.
  void check_against_rule(const std::vector<DTensor>& results) const {
    Signature call{.op = parts_.name};
    AttributeWriter writer(call.attributes, nullptr);
    op_.describe(attributes_, writer);
    for (const DTensor* x : operands_) {
      call.shapes.push_back(x->shape());
      call.dtypes.push_back(x->dtype());
    }
    const Rule rule = parts_.rule(call);
    std::vector<std::string> wanted;
    for (const Rule::Result& result : rule.results()) {
      Shape shape;
      for (const Rule::Dim& dim : result.term) shape.push_back(rule.extent(dim));
      wanted.push_back(text("{}{}", result.dtype, shape));
    }
    std::vector<std::string> made;
    made.reserve(results.size());
    for (const DTensor& y : results) made.push_back(text("{}{}", y.dtype(), y.shape()));
    if (made != wanted) {
      fail("{}: its composition made {}, but its rule gives {}", parts_.name, join(made),
           join(wanted));
    }
  }

  bool is_view_or_cast() const {
    return parts_.traits.role == Role::view || parts_.traits.role == Role::cast;
  }

  /// If the operand can be made again, then so can its views.
  void inherit_recipe(std::span<const DTensor> results) const {
    const std::shared_ptr<const Recipe>& source = state_of(*operands_[0]).recipe;
    const std::shared_ptr<const void> attributes = op_.copy(attributes_);
    for (size_t i = 0; i < results.size(); ++i) {
      const auto make = [op = op_.shared_from_this(), attributes, source, i] {
        std::vector<DTensor> views;
        op->apply(OpOperands{source->make()}, attributes.get(), &views);
        return views[i];
      };
      state_of(results[i]).recipe = std::make_shared<const Recipe>(Recipe{make, source->was_saved});
    }
  }

  /// Where an op has passed on terms whose totals are known, it runs on those too, so that its
  /// results need no reduction either. A total rounds unlike its terms, and slices may differ in
  /// what they have read. So there only views do, which are exact.
  void inherit_totals(std::span<const DTensor> results, const OpPlan& plan) const {
    if (results[0].layout().pending().empty() || remembered_total(results[0]) || plan.op.planner) {
      return;
    }
    if (parts_.traits.role != Role::view && has_pending_on_slice(operands_)) return;
    const std::optional<Operands> totals = with_remembered_totals(operands_);
    if (!totals) return;
    const Scoped<std::string*> unexplained(RankContext::current().state<EngineMode>().explanation,
                                           nullptr);
    const Candidate chosen = plan_for(plan.op, *totals, plan.call.attributes)->chosen;
    const auto is_total = [](const Layout& layout, const DTensor& y) {
      return layout == y.layout().reduced();
    };
    if (chosen.communicates || !std::ranges::equal(chosen.results, results, is_total)) return;
    const NoGrad unrecorded;
    const Uncaptured same_values;
    std::vector<DTensor> made;
    op_.apply(*totals, attributes_, &made);
    for (size_t i = 0; i < results.size(); ++i) state_of(results[i]).reduced = made[i];
  }

  const AnyOp& op_;
  const Parts& parts_;
  const Operands& operands_;
  const void* attributes_;
  bool records_ = false;
  /// Whether an operand remembers a reduction.
  bool remembers_ = false;
  bool spans_stages_ = false;
  const Site* site_ = nullptr;
  const Recording* recording_;
  Capture* capture_;
  std::vector<CapturedValue> captured_;
};

AnyOp::AnyOp(Parts parts) : parts_(std::move(parts)) {
  if (parts_.rule && parts_.has_kernel) op_.emplace(parts_.name, parts_.rule);
}

AnyOp::~AnyOp() = default;

DTensor AnyOp::apply(const Operands& operands, const void* attributes, std::vector<DTensor>* all,
                     bool in_place) const {
  if (!op_ && (parts_.has_kernel || !parts_.has_composition)) {
    fail("{}: an op needs a rule and a kernel, or a composition", parts_.name);
  }
  const auto hand_out = [all](std::vector<DTensor> results) {
    DTensor first = results[0];
    if (all) *all = std::move(results);
    return first;
  };
  Application application(*this, operands, attributes);
  if (application.spans_stages()) [[unlikely]] {
    const std::vector<DTensor> together = on_latest_stage(operands, parts_.traits.layout_operand);
    if (!together.empty()) return apply(together, attributes, all);
  }
  if (const Site* site = application.steering_site()) [[unlikely]] {
    return hand_out(site->steer({*this, operands, attributes, in_place}));
  }
  if (application.is_recorded_in_steps()) return hand_out(application.run_recorded_steps());
  application.capture_operands();

  std::shared_ptr<const OpPlan>* plan = nullptr;
  if (op_) {
    Attributes of_rule;
    AttributeWriter writer(of_rule, nullptr);
    describe(attributes, writer);
    plan =
        &plan_for({&*op_, parts_.traits.planner, parts_.has_composition, parts_.traits.is_built_in},
                  operands, of_rule);
  }
  if (plan == nullptr || (*plan)->composes) {
    std::vector<DTensor> results = application.run_composition();
    application.finish(results, nullptr);
    return hand_out(std::move(results));
  }

  // The call borrows the plan from its slot, since counting another owner would cost a small op a
  // twentieth of its time. If it throws, the plan is only looked up again.
  Call call(std::move(*plan), operands);
  if (in_place) call.target_ = &state_of(*operands[0]).shard;
  OpShards shards = application.run_kernel(call);
  // Most ops have one result, which so needs no list.
  if (shards.size() == 1 && all == nullptr) {
    DTensor y = call.wrap_checked(std::move(shards[0]), 0);
    application.finish({&y, 1}, &call);
    *plan = std::move(call.plan_);
    return y;
  }
  std::vector<DTensor> results;
  results.reserve(shards.size());
  for (int i = 0; i < shards.size(); ++i) {
    results.push_back(call.wrap_checked(std::move(shards[i]), i));
  }
  application.finish(results, &call);
  *plan = std::move(call.plan_);
  return hand_out(std::move(results));
}

void AnyOp::adopt(const Operands& operands, const void* attributes,
                  std::span<const DTensor> results) const {
  Application application(*this, operands, attributes);
  application.capture_operands();
  application.finish(results, nullptr);
}

}  // namespace tessera::detail
