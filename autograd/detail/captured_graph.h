#pragma once

#include <memory>

#include <boost/graph/adjacency_list.hpp>

#include "tessera/autograd/capture.h"
#include "tessera/dtensor/op_definition.h"

namespace tessera::detail {

struct CapturedNode {
  enum class Kind : uint8_t { input, constant, op, add_to_grad, write_back, output };

  Kind kind = Kind::op;
  /// All but its operands, which are its edges.
  graph::Node description = {};
  std::shared_ptr<const AnyOp> op = {};
  std::shared_ptr<const void> attributes = {};
  /// On the host, or on `meta` if it had no values.
  Tensor constant = {};
  /// The input that gets a gradient or is written to, and whether that gradient is reduced.
  int input = 0;
  bool reduces = true;
  /// Of an input: how many hooks its gradient had. Their ops are in the graph.
  size_t hooks = 0;
};

/// From the node that makes a value to one that uses it.
struct CapturedEdge {
  int result;
};

/// Vertices are numbered in the order of running, and a vertex's in-edges are its operands in
/// order.
struct CapturedGraph : boost::adjacency_list<boost::vecS, boost::vecS, boost::bidirectionalS,
                                             CapturedNode, CapturedEdge> {
  int size() const { return static_cast<int>(num_vertices(*this)); }

  std::vector<graph::Value> operands_of(int node) const {
    std::vector<graph::Value> operands;
    for (const auto& edge : boost::make_iterator_range(in_edges(node, *this))) {
      operands.push_back({static_cast<int>(source(edge, *this)), (*this)[edge].result});
    }
    return operands;
  }
};

std::vector<DTensor> replay(const CapturedGraph& graph, const std::vector<DTensor>& inputs);

}  // namespace tessera::detail
