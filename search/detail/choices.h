#pragma once

#include <deque>
#include <map>

#include "tessera/search/detail/op_strategies.h"
#include "tessera/search/detail/selection_problem.h"

namespace tessera::detail {

/// What there is to choose in a step, as variables whose states are strategies. The nodes at one
/// place in repeated blocks share a variable.
///
/// A result that several ops use has a variable too: the layout that it is brought to once for all
/// of them, and in which their gradients meet before they are reduced.
struct Choices {
  /// Inside the dry run that made `graph`. `prices` must outlive it.
  Choices(const StepGraph& graph, const ModelOutline& outline, const Trial& trial,
          const DeviceMesh& mesh, Prices& prices);

  struct Variable {
    const Strategies* strategies;
    /// How many nodes or results share it.
    int count = 0;
    bool is_pinned = false;
  };

  /// The seconds to go from each distinct port at one end to each at the other, and back.
  struct Moves {
    std::vector<int> from_ports;
    std::vector<int> to_ports;
    int columns;
    std::vector<float> forward;
    std::vector<float> backward;
  };

  struct Edge {
    int from;
    int to;
    const Moves* moves;
    int count = 0;
  };

  const Strategy& strategy(int variable, const Assignment& states) const {
    return (*variables[variable].strategies)[states[variable]];
  }

  std::vector<Variable> variables;
  std::vector<Edge> edges;
  /// By node: its variable, and the edge into each operand, or -1.
  std::vector<int> of_node;
  std::vector<std::vector<int>> edges_into;
  /// By value: its own variable and the edge into that, or -1.
  std::vector<int> of_value;
  std::vector<int> edge_into_value;

 private:
  class Builder;

  std::deque<Strategies> strategies_;
  std::deque<Moves> moves_;
};

}  // namespace tessera::detail
