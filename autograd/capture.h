#pragma once

#include <functional>
#include <iosfwd>
#include <memory>
#include <string>
#include <vector>

#include "tessera/dtensor/dtensor.h"

namespace tessera::detail {
struct CapturedGraph;
}

namespace tessera::graph {

/// A result of a node.
struct Value {
  int node;
  int result;

  bool operator==(const Value&) const = default;
};

struct Type {
  Shape shape;
  DType dtype;

  bool operator==(const Type&) const = default;
};

/// An op with its attributes. Beside ops there are "input", "constant", "output", "add_to_grad"
/// for what `backward` gives an input, and "write_back" for an input that was changed in place.
struct Node {
  std::string op;
  /// As text, in full precision: "eps=1e-05, centered=true".
  std::string attributes;
  std::vector<Value> operands;
  std::vector<Type> results;
  /// The path of the module that it ran in, if any.
  std::string module;
  bool in_backward = false;

  bool operator==(const Node&) const = default;
};

using Function = std::function<std::vector<DTensor>(const std::vector<DTensor>&)>;

/// The ops that a function ran, with global shapes and dtypes. It belongs to no mesh and no rank,
/// and never changes, so any thread may use it.
class Graph {
 public:
  /// Each comes after its operands, and the inputs come first.
  std::vector<Node> nodes() const;

  /// Runs the ops again on inputs of the captured shapes and dtypes, in any layouts and on any
  /// mesh. Like the function, it draws new random numbers, changes inputs in place and adds to
  /// their gradients. Its results have no history.
  std::vector<DTensor> operator()(const std::vector<DTensor>& inputs) const;

 private:
  friend Graph capture(const Function& function, const std::vector<DTensor>& inputs);

  explicit Graph(std::shared_ptr<const detail::CapturedGraph> graph) : graph_(std::move(graph)) {}

  static constexpr char kType[] = "Graph";
  detail::Handle<const detail::CapturedGraph, kType> graph_;
};

/// Runs `function(inputs)` once, and returns the ops that it ran, those of backward included.
///
/// List among `inputs` every tensor that a replay should take anew, such as all of a model's
/// parameters; the function may reach those in any way. All lie on one mesh. Any other tensor from
/// outside must be replicated and need no gradient, and is kept as a constant. What cannot be
/// captured, such as reading a value, is an error that names it.
Graph capture(const Function& function, const std::vector<DTensor>& inputs);

/// A line for each node: "%3 = matmul(%0, %2) {...}: float32[4, 8]".
std::string to_string(const Graph& graph);
std::string to_graphviz(const Graph& graph);

template <class Traits>
std::basic_ostream<char, Traits>& operator<<(std::basic_ostream<char, Traits>& out,
                                             const Graph& graph) {
  return out << to_string(graph);
}

}  // namespace tessera::graph
