#include "tessera/dtensor/detail/op_plan.h"

#include <array>

#include "tessera/base/detail/bounded_cache.h"
#include "tessera/base/detail/format.h"
#include "tessera/base/rank_context.h"
#include "tessera/collectives/detail/trial_world.h"
#include "tessera/dtensor/detail/engine_mode.h"
#include "tessera/dtensor/detail/halo.h"
#include "tessera/dtensor/detail/recipe.h"
#include "tessera/dtensor/detail/tensor_state.h"
#include "tessera/mesh/detail/common_mesh.h"
#include "tessera/mesh/detail/stage_mesh.h"

namespace tessera::detail {
namespace {

/// The top bits of an address are unused, which leaves room for the dtype.
uint64_t key_of_operand(const TensorState& state) {
  return key_of(state.layout.identity()) << 4U | static_cast<uint64_t>(state.shard.dtype());
}

Candidate choose_layouts(const OpPlan& plan, const Rule& rule, std::string* explanation) {
  if (plan.op.planner) return plan.op.planner(plan.call, plan.sources, plan.mesh, explanation);
  std::vector<Candidate> all;
  Candidate chosen = propagate(rule, plan.call, plan.sources, plan.mesh.links(), plan.mesh.device(),
                               plan.strict, explanation ? &all : nullptr);
  if (explanation)
    *explanation += describe_choice(plan.call.op, rule, plan.sources, chosen, std::move(all));
  return chosen;
}

void refuse_complex(const Signature& call, const Rule& rule) {
  std::vector<DType> dtypes = call.dtypes;
  for (const Rule::Result& result : rule.results()) dtypes.push_back(result.dtype);
  const auto found = std::ranges::find_if(dtypes, is_complex);
  if (found == dtypes.end() || rule.allows_complex()) return;
  const std::string_view called = RankContext::current().state<EngineMode>().composition;
  fail("{}: it does not take {}; apply it to real() and imag(), or to abs()",
       called.empty() ? call.op : called, *found);
}

/// A kernel makes the window of a sliding result, and not its shard.
void plan_halos(OpPlan& plan, const Rule& rule) {
  const size_t operands = rule.operands().size();
  for (size_t i = 0; i < operands + rule.results().size(); ++i) {
    const bool is_operand = i < operands;
    const Rule::Term& term = is_operand ? rule.operands()[i] : rule.results()[i - operands].term;
    std::vector<Halo::SlidingDim> sliding;
    for (int dim = 0; dim < std::ssize(term); ++dim) {
      if (const std::optional<Reach>& reach = term[dim].reach)
        sliding.push_back({dim, *reach, plan.chosen.factors[term[dim].factors[0]]});
    }
    if (sliding.empty()) continue;
    plan.halos.resize(operands + rule.results().size());
    plan.halos[i] = std::make_shared<const Halo>(
        plan.mesh, is_operand ? plan.chosen.operands[i] : plan.chosen.results[i - operands],
        std::move(sliding));
    if (!is_operand) plan.results[i - operands].shape = plan.halos[i]->window_shape();
  }
}

OpPlan make_plan(const PlannedOp& op, const Operands& operands, const Attributes& attributes,
                 bool strict, std::string* explanation) {
  OpPlan plan{.op = op,
              .mesh = operands[0]->mesh(),
              .cost_model_version = cost_model_version(),
              .strict = strict,
              .call = {.op = op.op->name(), .attributes = attributes}};
  Signature& call = plan.call;
  for (const DTensor* operand : operands) {
    refuse_outside_trial(call.op, operand->mesh().world());
    call.shapes.push_back(operand->shape());
    call.dtypes.push_back(operand->dtype());
    plan.sources.push_back(operand->layout());
    plan.operand_keys.push_back(key_of_operand(state_of(*operand)));
  }
  const Rule rule = op.op->rule()(call);
  rule.check(call);
  if (op.is_built_in) refuse_complex(call, rule);
  plan.composes = op.has_composition && !op.planner && cuts_a_whole_factor(rule, plan.sources);
  if (plan.composes) return plan;

  plan.chosen = choose_layouts(plan, rule, explanation);
  plan.device = shard_device(plan.mesh);
  for (int i = 0; i < operands.size(); ++i) {
    const Layout& target = plan.chosen.operands[i];
    plan.routes.push_back(
        target == plan.sources[i]
            ? nullptr
            : find_route(plan.mesh, plan.sources[i], plan.mesh, target, call.dtypes[i]));
    plan.moves_operands = plan.moves_operands || plan.routes.back();
  }
  for (size_t i = 0; i < rule.results().size(); ++i) {
    const Layout& layout = plan.chosen.results[i];
    plan.results.push_back({shard_shape(plan.mesh, layout), rule.results()[i].dtype, layout});
  }
  plan_halos(plan, rule);
  const auto is_reduced = [](const Rule::FactorInfo& factor) {
    return factor.role == Rule::Role::reduced;
  };
  if (std::ranges::any_of(rule.factors(), is_reduced)) {
    for (const Layout& source : plan.sources) {
      plan.reduced_layouts = mix(plan.reduced_layouts, source.hash());
    }
  }
  return plan;
}

/// A rank's plans. Making and hashing a key takes longer than a small op's kernel, so the plans
/// last used also stand in a table where a call is compared with one of them as it is.
class PlanCache {
 public:
  uint64_t made() const { return made_; }

  std::shared_ptr<const OpPlan>& get(const PlannedOp& op, const Operands& operands,
                                     const Attributes& attributes, bool strict) {
    uint64_t digest = key_of(op.op);
    for (const DTensor* x : operands) digest = 3 * digest + key_of_operand(state_of(*x));
    for (const int64_t attribute : attributes) digest = 5 * digest + attribute;
    Recent& recent = recent_[mix(0, digest) % recent_.size()];
    recent.prefetch_next();
    std::shared_ptr<const OpPlan>& plan = recent.plan;
    if (!plan || plan->strict != strict || !serves(*plan, op, operands, attributes)) {
      plan = look_up(op, operands, attributes, strict);
    }
    std::exchange(last_, &recent)->next = {&recent, plan.get(), plan->results.data()};
    return plan;
  }

  /// A slot for a plan that is not to be found again.
  std::shared_ptr<const OpPlan>& hold(OpPlan plan) {
    return held_ = std::make_shared<const OpPlan>(std::move(plan));
  }

 private:
  /// Ops come in the same order at every step, and by then their plans have left the caches. So a
  /// slot remembers where the memory of the following op lay. It is only prefetched, never read.
  struct Recent {
    struct Addresses {
      const void* slot = nullptr;
      const void* plan = nullptr;
      const void* results = nullptr;
    };

    [[gnu::always_inline]] void prefetch_next() const {
      constexpr size_t kLine = 64;
      const auto prefetch = [](const void* first, size_t bytes) __attribute__((always_inline)) {
        for (size_t at = 0; at < bytes; at += kLine)
          __builtin_prefetch(static_cast<const std::byte*>(first) + at);
      };
      prefetch(next.slot, 1);
      prefetch(next.plan, 6 * kLine);
      prefetch(next.results, 2 * kLine);
    }

    std::shared_ptr<const OpPlan> plan;
    Addresses next;
  };

  static bool serves(const OpPlan& plan, const PlannedOp& op, const Operands& operands,
                     const Attributes& attributes) {
    if (plan.op.op != op.op || plan.operand_keys.size() != operands.size()) return false;
    const uint64_t* key = plan.operand_keys.data();
    for (const DTensor* x : operands) {
      if (*key++ != key_of_operand(state_of(*x))) return false;
    }
    return &MeshState::of(plan.mesh) == &MeshState::of(state_of(*operands[0]).mesh) &&
           plan.call.attributes == attributes && plan.cost_model_version == cost_model_version();
  }

  [[gnu::noinline]] std::shared_ptr<const OpPlan> look_up(const PlannedOp& op,
                                                          const Operands& operands,
                                                          const Attributes& attributes,
                                                          bool strict) {
    CacheKey key = {key_of(op.op), key_of(&MeshState::of(state_of(*operands[0]).mesh)),
                    cost_model_version(), static_cast<uint64_t>(operands.size()),
                    static_cast<uint64_t>(strict)};
    for (const DTensor* x : operands) key.push_back(key_of_operand(state_of(*x)));
    key.append(attributes);
    return all_.get(key, [&] {
      // Now and then the plans in use must come here, or they would count as unused.
      if (++made_ % (BoundedCache<OpPlan>::kGeneration / 2) == 0) recent_ = {};
      return make_plan(op, operands, attributes, strict, nullptr);
    });
  }

  std::array<Recent, 256> recent_;
  Recent* last_ = recent_.data();
  std::shared_ptr<const OpPlan> held_;
  BoundedCache<OpPlan> all_;
  uint64_t made_ = 0;
};

std::vector<DTensor> on_common_mesh(std::string_view op, const Operands& operands) {
  DeviceMesh common = operands[0]->mesh();
  for (const DTensor* operand : operands) {
    refuse_outside_trial(op, operand->mesh().world());
    if (later_stage(common, operand->mesh())) {
      fail(
          "{}: its operands are on {} and on {}, and an op that is written with Call moves none "
          "between stages; redistribute the earlier one, or define it as an OpDefinition",
          op, common, operand->mesh());
    }
    common = require_common_mesh(op, common, operand->mesh());
  }
  std::vector<DTensor> lifted;
  for (const DTensor* operand : operands) {
    lifted.push_back(
        wrap(state_of(*operand).shard, common, lift(operand->layout(), operand->mesh(), common)));
  }
  return lifted;
}

}  // namespace

uint64_t plans_made() { return RankContext::current().state<PlanCache>().made(); }

std::shared_ptr<const OpPlan>& plan_for(const PlannedOp& op, const Operands& operands,
                                        const Attributes& attributes) {
  const std::string_view name = op.op->name();
  RankContext& context = RankContext::current();
  const Recording& recording = context.state<Recording>();
  const MeshState& first = MeshState::of(state_of(*operands[0]).mesh);
  bool one_mesh = true;
  for (const DTensor* x : operands) {
    const TensorState& state = state_of(*x);
    recording.check_unchanged(name, state);
    one_mesh = one_mesh && MeshState::of(state.mesh).grid == first.grid;
  }
  if (!one_mesh) {
    const std::vector<DTensor> lifted = on_common_mesh(name, operands);
    return plan_for(op, lifted, attributes);
  }
  const EngineMode& mode = context.state<EngineMode>();
  const bool strict = mode.strict || mode.passes_all_sums;
  PlanCache& cache = context.state<PlanCache>();
  if (mode.explanation) {
    return cache.hold(make_plan(op, operands, attributes, strict, mode.explanation));
  }
  return cache.get(op, operands, attributes, strict);
}

}  // namespace tessera::detail
