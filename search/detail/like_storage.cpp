#include "tessera/search/detail/like_storage.h"

namespace tessera::detail {

std::vector<Assignment> with_like_storage(const StepGraph& graph, const Choices& choices,
                                          const Assignment& states) {
  // The variables of each block's parameters. Repeated blocks have the same.
  std::map<int, std::vector<int>> blocks;
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    if (graph.nodes[i].kind == StepGraph::Node::Kind::parameter)
      blocks[graph.block_of(graph.nodes[i])].push_back(choices.of_node[i]);
  }
  const auto port_of = [&](int variable) { return choices.strategy(variable, states).results[0]; };
  std::vector<Assignment> variants = {states, states};
  for (const auto& [block, variables] : blocks) {
    const int largest = std::ranges::max(
        variables, {}, [&](int variable) { return port_of(variable).value->local_elements; });
    const Strategy::Storage& model = choices.strategy(largest, states).storage;
    for (const int variable : variables) {
      const Strategies& strategies = *choices.variables[variable].strategies;
      const Port port = port_of(variable);
      const MeshDimSet cut = port.value->layout.cut_dims();
      const auto store = [&](Assignment& variant, MeshDimSet fully, MeshDimSet optimizer) {
        const auto found = std::ranges::find_if(strategies, [&](const Strategy& strategy) {
          return strategy.results[0] == port && strategy.storage.fully_sharded == fully - cut &&
                 strategy.storage.optimizer_sharded == optimizer - cut;
        });
        if (found != strategies.end())
          variant[variable] = static_cast<int>(found - strategies.begin());
      };
      if (variants[0][variable] == states[variable])
        store(variants[0], model.fully_sharded, model.optimizer_sharded);
      if (variants[1][variable] == states[variable])
        store(variants[1], model.fully_sharded | model.optimizer_sharded, {});
    }
  }
  if (variants[0] == variants[1]) variants.pop_back();
  std::erase(variants, states);
  return variants;
}

}  // namespace tessera::detail
