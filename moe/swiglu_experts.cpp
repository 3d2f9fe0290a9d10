#include "tessera/moe/swiglu_experts.h"

#include "tessera/autograd/backward.h"
#include "tessera/autograd/detail/recomputed_op.h"
#include "tessera/dtensor/detail/capturing.h"
#include "tessera/dtensor/detail/op_plan.h"
#include "tessera/moe/detail/composed_experts.h"
#include "tessera/moe/detail/local_experts.h"
#include "tessera/ops/detail/support.h"
#include "tessera/ops/unary.h"

namespace tessera::moe {
namespace {

using namespace detail;

constexpr std::string_view kExpertsName = "swiglu_experts";

/// The backward op has the gradient of the result last.
enum ExpertOperand : uint8_t { kTokens, kChosen, kWeights, kGateUp, kDown, kGrad };

/// The table and the activations of a forward call. Their sizes depend on values, so they are no
/// results of the op. They only save work: without them, as in a replay, backward makes them again.
class KeptActivations {
 public:
  void keep(std::shared_ptr<const RoutingTable> table, const ExpertActivations& activations,
            const DeviceMesh& mesh) {
    table_ = std::move(table);
    // A recomputation that keeps the results of products will not run the kernel again.
    Recording& recording = RankContext::current().state<Recording>();
    const Scoped<decltype(Recording::saver)> saving(
        recording.saver, recording.kernel_runner ? nullptr : recording.saver);
    const DeviceMesh own = mesh.local();
    const auto& [tokens, weights, gate, up] = activations;
    // A search for a plan tries the op again and again with the same attributes.
    saved_.clear();
    for (const Tensor& x : {tokens, weights, gate, up})
      saved_.emplace_back(wrap(x, own, Layout::replicated(x.shape(), own.shape())));
  }

  const std::shared_ptr<const RoutingTable>& table() const { return table_; }
  ExpertActivations activations() const {
    const auto shard = [&](int i) { return state_of(saved_[i].get()).shard; };
    return {shard(0), shard(1), shard(2), shard(3)};
  }

 private:
  std::shared_ptr<const RoutingTable> table_;
  std::vector<SavedTensor> saved_;
};

struct ExpertsCall {
  std::shared_ptr<KeptActivations> kept = {};

  void describe(AttributeWriter& /*writer*/) const {}
};

struct ExpertsBackward {
  /// Which pairs of gradients it gives: of the tokens and their weights, and of the experts.
  bool of_tokens;
  bool of_experts;
  std::shared_ptr<KeptActivations> kept;
  /// Sums that the kernel takes over and adds to, if they lie like its results.
  DTensor* gate_up_total;
  DTensor* down_total;

  void describe(AttributeWriter& writer) const {
    writer.for_rule("of_tokens", of_tokens);
    writer.for_rule("of_experts", of_experts);
  }
};

void check_expert_shapes(const std::vector<Shape>& shapes) {
  const Shape& x = shapes[kTokens];
  const Shape& chosen = shapes[kChosen];
  const Shape& down = shapes[kDown];
  if (x.empty() || chosen.size() != x.size() || shapes[kWeights] != chosen ||
      with_extent(chosen, x.size() - 1, x.back()) != x) {
    fail(
        "{}: the tokens, their choices and their weights have the shapes {}, {} and {}; they must "
        "be [..., width], [..., k] and [..., k]",
        kExpertsName, x, chosen, shapes[kWeights]);
  }
  if (down.size() != 3 || down[0] == 0 || down[1] != x.back() ||
      shapes[kGateUp] != Shape{down[0], 2 * down[2], down[1]}) {
    fail(
        "{}: gate_up and down have the shapes {} and {}; they must be [experts, 2 * hidden, {}] "
        "and [experts, {}, hidden], with an expert or more",
        kExpertsName, shapes[kGateUp], down, x.back(), x.back());
  }
}

/// Of both ops. No rule can say that one mesh dim cuts both the tokens and the experts, so
/// `plan_experts` chooses the layouts.
Rule experts_rule(const Signature& call) {
  check_expert_shapes(call.shapes);
  const bool is_backward = call.shapes.size() > kGrad;
  const Shape& chosen = call.shapes[kChosen];
  const Shape& sizes = call.shapes[kDown];
  Rule rule;
  const Rule::Factor experts = rule.reduced(sizes[0]);
  const Rule::Factor width = rule.whole(sizes[1]);
  const Rule::Factor hidden = rule.reduced(sizes[2]);
  Rule::Term tokens;
  for (int dim = 0; dim + 1 < chosen.size(); ++dim)
    tokens.emplace_back(is_backward ? rule.reduced(chosen[dim]) : rule.free(chosen[dim]));
  for (const Rule::Dim& dim : tokens) rule.cuts_together({{dim.factors[0], experts}});
  Rule::Term picks = tokens;
  tokens.emplace_back(width);
  picks.emplace_back(rule.whole(chosen.back()));
  const Rule::Term gate_up = {experts, Rule::Dim::product({rule.whole(2), hidden}), width};
  const Rule::Term down = {experts, width, hidden};
  rule.operand(tokens).operand(picks).operand(picks).operand(gate_up).operand(down);
  rule.work((is_backward ? 6 : 3) / static_cast<double>(sizes[0]));
  const DType dtype = call.dtypes[kTokens];
  if (!is_backward) return rule.result(tokens, dtype);
  rule.operand(tokens);
  if (call.attributes[0] != 0) rule.result(tokens, dtype).result(picks, call.dtypes[kWeights]);
  if (call.attributes[1] != 0) rule.result(gate_up, dtype).result(down, dtype);
  return rule;
}

/// The experts and their hidden units stay as they are cut, and so do the tokens where they can.
Candidate plan_experts(const Signature& call, const std::vector<Layout>& sources,
                       const DeviceMesh& /*mesh*/, std::string* explanation) {
  const DimLayout& experts = sources[kGateUp].dims()[0];
  const DimLayout& units = sources[kDown].dims()[2];
  const ExpertLayouts layouts(sources[kTokens], experts,
                              units.keeping(units.mesh_dims() - experts.mesh_dims()));
  const int64_t width = call.shapes[kTokens].back();
  const int64_t k = call.shapes[kChosen].back();
  const std::vector gate_up = {DimLayout::merge(DimLayout(2), layouts.hidden), DimLayout(width)};
  const std::vector down = {DimLayout(width), layouts.hidden};
  Candidate chosen{
      .operands = {layouts.of_tokens(width), layouts.of_tokens(k), layouts.of_tokens(k),
                   layouts.of_experts(gate_up), layouts.of_experts(down)},
      .schedule = std::make_shared<const ExpertLayouts>(layouts)};
  if (sources.size() > kGrad) {
    chosen.operands.push_back(layouts.of_tokens(width));
    if (call.attributes[0] != 0)
      chosen.results = {layouts.of_token_terms(width), layouts.of_token_terms(k)};
    if (call.attributes[1] != 0) {
      chosen.results.push_back(layouts.of_expert_terms(gate_up));
      chosen.results.push_back(layouts.of_expert_terms(down));
    }
  } else {
    chosen.results = {layouts.of_token_terms(width)};
  }
  chosen.communicates = !layouts.travel_dims().empty() || chosen.operands != sources;
  if (explanation != nullptr) {
    *explanation +=
        text("{}: the tokens as {} and the experts as {}; {}\n", call.op, chosen.operands[kTokens],
             chosen.operands[kGateUp],
             layouts.travel_dims().empty() ? "no token travels" : "tokens travel to their experts");
  }
  return chosen;
}

std::shared_ptr<const RoutingTable> table_for(const Call& call) {
  const OpPlan& plan = call.plan();
  return std::make_shared<const RoutingTable>(
      kExpertsName, call[kChosen], plan.mesh,
      *static_cast<const ExpertLayouts*>(plan.chosen.schedule.get()));
}

OpShards run_experts(const Call& call, const ExpertsCall& a) {
  if (!call.plan().mesh.is_member()) return OpShards(call);
  const std::shared_ptr<const RoutingTable> table = table_for(call);
  const LocalExperts experts(*table, call[kGateUp], call[kDown]);
  const ExpertActivations activations = experts.project(call[kTokens], call[kWeights]);
  if (a.kept && !is_in_recomputed_op()) a.kept->keep(table, activations, call.plan().mesh);
  return experts.answer(activations).reshape(call.shape());
}

ExpertGradient start_gradient(const Call& call, int result, DTensor* total) {
  Tensor shard = take_total(call, result, total);
  if (!shard.defined()) return {call.empty(result)};
  shard.mutable_bytes();
  return {shard, true};
}

OpShards run_experts_backward(const Call& call, const ExpertsBackward& a) {
  std::vector<Tensor> results;
  if (!call.plan().mesh.is_member()) {
    for (int i = 0; i < call.results(); ++i) results.push_back(call.empty(i));
    return results;
  }
  const std::shared_ptr<const RoutingTable> table = a.kept ? a.kept->table() : table_for(call);
  const LocalExperts experts(*table, call[kGateUp], call[kDown]);
  const ExpertActivations activations =
      a.kept ? a.kept->activations() : experts.project(call[kTokens], call[kWeights]);
  ExpertGradient of_gate_up;
  ExpertGradient of_down;
  if (a.of_experts) {
    of_gate_up = start_gradient(call, call.results() - 2, a.gate_up_total);
    of_down = start_gradient(call, call.results() - 1, a.down_total);
  }
  results = experts.backward(activations, call[kGrad], a.of_tokens, of_gate_up, of_down);
  for (int i = 0; i < std::ssize(results); ++i) results[i] = results[i].reshape(call.shape(i));
  if (a.of_experts) results.insert(results.end(), {of_gate_up.shard, of_down.shard});
  return results;
}

const BuiltIn<ExpertsBackward> kExpertsBackward({.name = "swiglu_experts_backward",
                                                 .rule = experts_rule,
                                                 .kernel = run_experts_backward},
                                                {.planner = plan_experts});

/// The same gradients with a history.
Gradients differentiable_gradients(const OpBackward& backward) {
  // Each operand gets a node of its own, since the weights are computed from the tokens.
  Tensors operands;
  Tensors wanted;
  for (int i = 0; i < kGrad; ++i) {
    const DTensor x = backward.operand(i);
    operands.push_back(to(x, x.dtype()));
    if (backward.needs(i)) wanted.push_back(operands.back());
  }
  const DTensor y = experts_by_sorting({operands[kTokens], operands[kChosen], operands[kWeights],
                                        operands[kGateUp], operands[kDown]});
  const Tensors found = grad(y, wanted, {.grad = backward.grad(), .create_graph = true});
  Gradients grads(kGrad);
  for (int i = 0, next = 0; i < kGrad; ++i) {
    if (backward.needs(i)) grads[i] = found[next++];
  }
  return grads;
}

Gradients experts_gradient(const OpBackward& backward, const ExpertsCall& a) {
  if (is_grad_enabled()) return differentiable_gradients(backward);
  Tensors operands;
  for (int i = 0; i < kGrad; ++i) operands.push_back(backward.operand(i));
  operands.push_back(backward.grad());
  // A graph keeps the attributes, and must keep no values.
  const bool is_eager = current_capture() == nullptr;
  const auto total = [&](int i) { return is_eager ? backward.plain().totals[i] : nullptr; };
  const ExpertsBackward wanted{backward.needs(kTokens) || backward.needs(kWeights),
                               backward.needs(kGateUp) || backward.needs(kDown),
                               is_eager && a.kept && a.kept->table() ? a.kept : nullptr,
                               total(kGateUp), total(kDown)};
  const Tensors results = kExpertsBackward.apply(operands, wanted);
  Gradients grads(kGrad);
  if (wanted.of_tokens)
    std::tie(grads[kTokens], grads[kWeights]) = std::tie(results[0], results[1]);
  if (wanted.of_experts) std::copy(results.end() - 2, results.end(), grads.begin() + kGateUp);
  return grads;
}

const BuiltIn<ExpertsCall> kExperts({.name = kExpertsName,
                                     .rule = experts_rule,
                                     .kernel = run_experts,
                                     .gradient = experts_gradient,
                                     .uses = {{.operands = {kTokens, kChosen, kWeights, kGateUp,
                                                            kDown}}}},
                                    {.planner = plan_experts});

}  // namespace

DTensor swiglu_experts(const DTensor& x, const DTensor& chosen, const DTensor& weights,
                       const DTensor& gate_up, const DTensor& down) {
  require_weights_for(kExpertsName, x, gate_up);
  require_weights_for(kExpertsName, x, down);
  require_indices(kExpertsName, chosen);
  require_floating(kExpertsName, weights);
  const bool keeps = should_record({x, weights, gate_up, down}) && current_capture() == nullptr &&
                     !RankContext::current().state<Recording>().recomputes_captured;
  return kExperts({x, chosen, weights, gate_up, down},
                  {keeps ? std::make_shared<KeptActivations>() : nullptr});
}

}  // namespace tessera::moe
