#include "tessera/search/detail/plan_writer.h"

namespace tessera::detail {
namespace {

/// Whether the engine slices one operand as another is cut. A window of a factor, as in `cat`,
/// tells it nothing of the rest, and an op's own planner takes the operands as they lie.
bool follows_others(const Rule& rule) {
  const auto has_window = [](const Rule::Term& term) {
    return std::ranges::any_of(term, [](const Rule::Dim& dim) { return dim.part.has_value(); });
  };
  return rule.joint_cuts().empty() && std::ranges::none_of(rule.operands(), has_window);
}

class PlanWriter {
 public:
  PlanWriter(const StepGraph& graph, const Choices& choices, const Assignment& states,
             Prices& prices)
      : graph_(graph), choices_(choices), states_(states), prices_(prices) {}

  const Strategy& strategy_of(int node) const {
    return choices_.strategy(choices_.of_node[node], states_);
  }

  const Placements& placements_of(const Prices::Known& known) {
    const auto [found, is_new] = placements_.try_emplace(&known);
    if (is_new) found->second = known.layout.placements();
    return found->second;
  }

  PlanData::Redistributions redistributions_of(int number) {
    const StepGraph::Node& node = graph_.nodes[number];
    const Strategy& strategy = strategy_of(number);
    PlanData::Redistributions entry;
    // The engine slices the other operands to suit the cuts that one of them has.
    MeshDimSet offered;
    for (size_t i = 0; i < node.operands.size(); ++i) {
      if (node.operands[i] < 0) continue;
      const Prices::Known& given = layout_of(node.operands[i]);
      const Prices::Known& wanted = *strategy.operands[i].value;
      offered |= (prices_.only_slices(given, wanted) ? given : wanted).layout.cut_dims();
    }
    const StepGraph::Call& call = graph_.call_of(node);
    for (int i = 0; i < std::ssize(node.operands); ++i) {
      entry.shapes.push_back(call.operands[i].shape);
      if (node.operands[i] < 0) continue;
      const Prices::Known& given = layout_of(node.operands[i]);
      const Prices::Known& wanted = *strategy.operands[i].value;
      const bool is_sliced = follows_others(call.rule) && call.rule.pinned() != i &&
                             !graph_.is_layout_only({number, i}) &&
                             prices_.only_slices(given, wanted) &&
                             offered.contains(wanted.layout.cut_dims());
      const bool is_reduced = (graph_.is_layout_only({number, i}) ||
                               (node.operands.size() == 1 && call.op->parts().has_kernel &&
                                call.rule.permissions().empty())) &&
                              given.layout.reduced() == wanted.layout;
      if (is_sliced || is_reduced || prices_.is_as_good(given, wanted)) continue;
      entry.operands[i] = placements_of(wanted);
      offered |= wanted.layout.cut_dims();
    }
    for (int i = 0; i < std::ssize(node.results); ++i) {
      const Prices::Known& wanted = layout_of(node.results[i]);
      // A pin holds even if the operands come in other layouts than the search expects.
      if (&wanted != strategy.results[i].value || is_pinned(node.results[i]))
        entry.results[i] = placements_of(wanted);
    }
    return entry;
  }

 private:
  bool is_pinned(int number) const {
    const int shared = choices_.of_value[number];
    return shared >= 0 && choices_.variables[shared].is_pinned;
  }

  /// As its users get it.
  const Prices::Known& layout_of(int number) {
    const StepGraph::Value& value = graph_.values[number];
    const Prices::Known& made = *strategy_of(value.node).results[value.result].value;
    const int shared = choices_.of_value[number];
    if (shared < 0) return made;
    const Prices::Known& wanted = *choices_.strategy(shared, states_).results[0].value;
    return prices_.is_as_good(made, wanted) && !is_pinned(number) ? made : wanted;
  }

  const StepGraph& graph_;
  const Choices& choices_;
  const Assignment& states_;
  Prices& prices_;
  std::map<const Prices::Known*, Placements> placements_;
};

}  // namespace

PlanData write_plan(const StepGraph& graph, const ModelOutline& outline, const Choices& choices,
                    const Assignment& states, const Forecast::Recomputed& recomputed,
                    const std::vector<MeshDim>& mesh, Prices& prices) {
  using enum StepGraph::Node::Kind;
  PlanWriter writer(graph, choices, states, prices);
  PlanData plan{mesh};
  for (const ModelOutline::Parameter& named : outline.parameters)
    plan.parameters[named.name] = {named.parameter.shape(), Placements(mesh.size())};
  // An input that came only after the first micro-batch stays replicated.
  for (size_t i = outline.parameters.size(); i < graph.anchors.size(); ++i)
    plan.inputs[graph.anchors[i].name] = Placements(mesh.size());
  for (int number = 0; number < std::ssize(graph.nodes); ++number) {
    const StepGraph::Node& node = graph.nodes[number];
    const Strategy& strategy = writer.strategy_of(number);
    if (node.kind == input)
      plan.inputs[node.name] = writer.placements_of(*strategy.results[0].value);
    if (node.kind == parameter) {
      const Prices::Known& value = *strategy.results[0].value;
      plan.parameters[node.name] = {value.layout.shape(), writer.placements_of(value),
                                    strategy.storage.fully_sharded,
                                    strategy.storage.optimizer_sharded};
    }
    if (node.kind != op) continue;
    PlanData::Redistributions entry = writer.redistributions_of(number);
    std::vector<PlanData::Redistributions>& entries = plan.activations[node.name];
    const auto same = std::ranges::find(entries, entry.shapes, &PlanData::Redistributions::shapes);
    if (same == entries.end()) {
      entries.push_back(std::move(entry));
    } else {
      same->operands.merge(entry.operands);
      same->results.merge(entry.results);
    }
  }
  // An entry without redistributions stays beside one with, whose op it must not be taken for.
  std::erase_if(plan.activations, [](const auto& named) {
    return std::ranges::all_of(named.second, [](const PlanData::Redistributions& entry) {
      return entry.operands.empty() && entry.results.empty();
    });
  });
  for (size_t i = 0; i < outline.blocks.size(); ++i) {
    if (recomputed[i] != Recomputation::none)
      plan.recomputed[outline.blocks[i].name] = recomputed[i];
  }
  return plan;
}

}  // namespace tessera::detail
