#include <array>

#include "tessera/base/detail/bounded_cache.h"
#include "tessera/base/detail/events.h"
#include "tessera/base/detail/format.h"
#include "tessera/base/rank_context.h"
#include "tessera/dtensor/detail/oversight.h"
#include "tessera/dtensor/detail/propagation.h"
#include "tessera/dtensor/detail/recipe.h"
#include "tessera/dtensor/detail/route.h"
#include "tessera/dtensor/detail/tensor_state.h"
#include "tessera/dtensor/op.h"
#include "tessera/mesh/detail/common_mesh.h"

namespace tessera {
namespace detail {

/// What one rank does for every call with the same key. It holds no values.
struct OpPlan {
  const Op* op;
  DeviceMesh mesh;
  Signature call;
  uint64_t cost_model_version;
  bool strict;
  /// Kept alive, since the key holds their addresses.
  std::vector<Layout> sources;
  Candidate chosen;
  /// Null for an operand that stays as it is.
  std::vector<std::shared_ptr<const Route>> routes = {};
  std::vector<Shape> shapes = {};
  std::vector<DType> dtypes = {};
  Device device = shard_device(mesh);
  /// A digest of the sources if the op reduces some of their dims, and else zero.
  uint64_t reduced_layouts = 0;
};

}  // namespace detail

namespace {

using detail::fail;
using detail::MeshState;
using detail::OpPlan;
using detail::state_of;

OpPlan make_plan(const Op& op, const Operands& operands, const Attributes& attributes, bool strict,
                 std::string* explanation) {
  OpPlan plan{&op,
              operands[0]->mesh(),
              {.op = op.name(), .attributes = attributes},
              detail::cost_model_version(),
              strict};
  Signature& call = plan.call;
  for (const DTensor* operand : operands) {
    call.shapes.push_back(operand->shape());
    call.dtypes.push_back(operand->dtype());
    plan.sources.push_back(operand->layout());
  }
  const Rule rule = op.rule()(call);
  std::vector<detail::Candidate> all;
  plan.chosen = detail::propagate(rule, call, plan.sources, plan.mesh.links(), plan.mesh.device(),
                                  strict, explanation ? &all : nullptr);
  if (explanation) {
    *explanation += detail::describe_choice(op.name(), rule, plan.sources, std::move(all));
  }
  for (int i = 0; i < operands.size(); ++i) {
    const Layout& target = plan.chosen.operands[i];
    plan.routes.push_back(
        target == plan.sources[i]
            ? nullptr
            : detail::find_route(plan.mesh, plan.sources[i], plan.mesh, target, call.dtypes[i]));
  }
  for (size_t i = 0; i < rule.results().size(); ++i) {
    plan.shapes.push_back(detail::shard_shape(plan.mesh, plan.chosen.results[i]));
    plan.dtypes.push_back(rule.results()[i].dtype);
  }
  const auto is_reduced = [](const Rule::FactorInfo& factor) {
    return factor.role == Rule::Role::reduced;
  };
  if (std::ranges::any_of(rule.factors(), is_reduced)) {
    for (const Layout& source : plan.sources) {
      plan.reduced_layouts = detail::mix(plan.reduced_layouts, source.hash());
    }
  }
  return plan;
}

/// A rank's plans. Making and hashing a key takes longer than a small op's kernel, so the plans
/// last used also stand in a table where a call is compared with one of them as it is.
class PlanCache {
 public:
  const std::shared_ptr<const OpPlan>& get(const Op& op, const Operands& operands,
                                           const Attributes& attributes, bool strict) {
    uint64_t digest = detail::key_of(&op);
    for (const DTensor* x : operands) digest = 3 * digest + key_of(state_of(*x));
    for (const int64_t attribute : attributes) digest = 5 * digest + attribute;
    std::shared_ptr<const OpPlan>& recent = recent_[detail::mix(0, digest) % recent_.size()];
    if (!recent || recent->strict != strict || !serves(*recent, op, operands, attributes)) {
      recent = look_up(op, operands, attributes, strict);
    }
    return recent;
  }

 private:
  /// The top bits of an address are unused, which leaves room for the dtype.
  static uint64_t key_of(const detail::TensorState& state) {
    return detail::key_of(state.layout.identity()) << 4U |
           static_cast<uint64_t>(state.shard.dtype());
  }

  static bool serves(const OpPlan& plan, const Op& op, const Operands& operands,
                     const Attributes& attributes) {
    if (plan.op != &op || std::ssize(plan.sources) != operands.size()) return false;
    for (int i = 0; i < operands.size(); ++i) {
      const detail::TensorState& state = state_of(*operands[i]);
      if (plan.sources[i] != state.layout || plan.call.dtypes[i] != state.shard.dtype())
        return false;
    }
    return &MeshState::of(plan.mesh) == &MeshState::of(state_of(*operands[0]).mesh) &&
           plan.call.attributes == attributes &&
           plan.cost_model_version == detail::cost_model_version();
  }

  [[gnu::noinline]] std::shared_ptr<const OpPlan> look_up(const Op& op, const Operands& operands,
                                                          const Attributes& attributes,
                                                          bool strict) {
    detail::CacheKey key = {detail::key_of(&op),
                            detail::key_of(&MeshState::of(state_of(*operands[0]).mesh)),
                            detail::cost_model_version(), static_cast<uint64_t>(operands.size()),
                            static_cast<uint64_t>(strict)};
    for (const DTensor* x : operands) key.push_back(key_of(state_of(*x)));
    key.append(attributes);
    return all_.get(key, [&] {
      // Now and then the plans in use must come here, or they would count as unused.
      if (++made_ % (detail::BoundedCache<OpPlan>::kGeneration / 2) == 0) recent_ = {};
      return make_plan(op, operands, attributes, strict, nullptr);
    });
  }

  std::array<std::shared_ptr<const OpPlan>, 256> recent_;
  detail::BoundedCache<OpPlan> all_;
  uint64_t made_ = 0;
};

std::vector<DTensor> on_common_mesh(std::string_view op, const Operands& operands) {
  DeviceMesh common = operands[0]->mesh();
  for (const DTensor* operand : operands) {
    common = detail::require_common_mesh(op, common, operand->mesh());
  }
  std::vector<DTensor> lifted;
  for (const DTensor* operand : operands) {
    lifted.push_back(detail::wrap(state_of(*operand).shard, common,
                                  detail::lift(operand->layout(), operand->mesh(), common)));
  }
  return lifted;
}

bool are_on_one_mesh(const Operands& operands) {
  return std::all_of(operands.begin() + 1, operands.end(), [&](const DTensor* x) {
    return state_of(*x).mesh == state_of(*operands[0]).mesh;
  });
}

/// Operands on different slices keep their shards on the common mesh, so only the plan needs it.
std::shared_ptr<const OpPlan> plan_for(const Op& op, const Operands& operands,
                                       const Attributes& attributes, bool strict,
                                       std::string* explanation) {
  if (!are_on_one_mesh(operands)) {
    const std::vector<DTensor> lifted = on_common_mesh(op.name(), operands);
    return plan_for(op, lifted, attributes, strict, explanation);
  }
  if (explanation) {
    return std::make_shared<const OpPlan>(make_plan(op, operands, attributes, strict, explanation));
  }
  return RankContext::current().state<PlanCache>().get(op, operands, attributes, strict);
}

/// Whether running `of_totals` and making its results pending gives what `of_terms` would.
bool stands_in_for(const OpPlan& of_totals, const OpPlan& of_terms) {
  const auto is_total = [](const Layout& total, const Layout& terms) {
    return total == terms.reduced();
  };
  return !of_totals.chosen.communicates &&
         std::ranges::equal(of_totals.chosen.results, of_terms.chosen.results, is_total);
}

}  // namespace

Call::Call(const Op& op, const Operands& operands, const Attributes& attributes) {
  if (operands.empty()) fail("{}: there are no operands", op.name());
  RankContext& context = RankContext::current();
  const detail::Recording& recording = context.state<detail::Recording>();
  for (int i = 0; i < operands.size(); ++i) {
    if (!operands[i]->defined()) fail("{}: operand {} is undefined", op.name(), i);
    recording.check_unchanged(op.name(), state_of(*operands[i]));
  }
  const detail::Oversight& oversight = context.state<detail::Oversight>();
  plan_ = plan_for(op, operands, attributes, oversight.strict, oversight.explanation);

  provenance_.reduced_layouts = plan_->reduced_layouts;
  for (const DTensor* x : operands) {
    const detail::TensorState& state = state_of(*x);
    provenance_.part_since_seeding =
        std::max(provenance_.part_since_seeding, state.provenance.part_since_seeding);
    // Another slice may have come to its operand in another way.
    if (state.provenance.reduced_layouts != 0 && state.mesh == plan_->mesh) {
      provenance_.reduced_layouts =
          detail::mix(provenance_.reduced_layouts, state.provenance.reduced_layouts);
    }
  }

  Operands sources = operands;
  if (oversight.strict) {
    // A program that has read a pending tensor may go on with it. The totals are used where the
    // terms would be refused, or give the same layouts, so no layout depends on what was read.
    Operands totals = operands;
    for (const DTensor*& x : totals) {
      if (const DTensor* total = detail::remembered_total(*x)) x = total;
    }
    if (totals != operands) {
      auto of_totals = plan_for(op, totals, attributes, true, nullptr);
      if (plan_->chosen.communicates || stands_in_for(*of_totals, *plan_)) {
        if (!plan_->chosen.communicates) plan_of_terms_ = plan_;
        plan_ = std::move(of_totals);
        sources = totals;
      }
    }
    detail::refuse_communication(op.name(), plan_->routes);
  }
  if (!context.sinks.empty()) {
    detail::emit(&detail::EventSink::on_op, {this, op.name(), plan_->mesh.is_member()});
  }

  for (int i = 0; i < sources.size(); ++i) {
    if (!plan_->routes[i]) {
      shards_.push_back(&state_of(*sources[i]).shard);
      continue;
    }
    // Never reallocated, so that the addresses last.
    moved_.reserve(sources.size());
    shards_.push_back(
        &moved_.emplace_back(detail::shard_in(op.name(), *sources[i], plan_->routes[i])));
  }
}

Call::~Call() { detail::emit(&detail::EventSink::on_op_end, this); }

Runs Call::indices(Rule::Factor factor) const {
  return plan_->chosen.factors.at(factor).indices(detail::grid_of(plan_->mesh).at);
}

int Call::results() const { return static_cast<int>(plan_->shapes.size()); }

const Shape& Call::shape(int result) const { return plan_->shapes.at(result); }

DType Call::dtype(int result) const { return plan_->dtypes.at(result); }

Device Call::device() const { return plan_->device; }

const Layout& Call::layout(int result) const { return plan_->chosen.results.at(result); }

DTensor Call::wrap(Tensor shard, int result) const {
  if (shard.shape() != shape(result) || shard.dtype() != dtype(result) ||
      shard.device() != device() || !shard.defined()) {
    fail("{}: its kernel made {}{} on {}, but its rule gives this rank {}{} on {}",
         plan_->op->name(), shard.dtype(), shard.shape(), shard.device(), dtype(result),
         shape(result), device());
  }
  DTensor y = detail::TensorState::make(std::move(shard), plan_->mesh, layout(result));
  if (plan_of_terms_) y = detail::made_pending(y, plan_of_terms_->chosen.results[result]);
  detail::TensorState& state = state_of(y);
  state.provenance = provenance_;
  // No collective will come for a replica, and ranks may use one in ways of their own.
  if (state.layout.cut_dims().empty() && state.layout.pending().empty()) {
    state.provenance.reduced_layouts = 0;
  }
  return y;
}

}  // namespace tessera
