#pragma once

#include <memory>
#include <string>
#include <vector>

#include "tessera/dtensor/op_definition.h"
#include "tessera/search/detail/steering.h"
#include "tessera/search/detail/trial.h"

namespace tessera::detail {

/// The forward ops of a step. Backward follows from them, since the engine lays each gradient out
/// like its value. It holds tensors, and so lives inside the dry run that made it.
struct StepGraph {
  /// An op with its attributes and its operands' types. Repeated blocks share these.
  struct Call {
    struct Operand {
      Shape shape;
      DType dtype;
      bool needs_grad;
      bool is_weight;
      /// If it is no value of the graph, the plan leaves it as it is.
      DTensor constant;
    };

    std::shared_ptr<const AnyOp> op;
    std::shared_ptr<const void> attributes;
    std::vector<Operand> operands;
    /// The op's own, or for a composition one that takes dims of equal extent to belong together.
    Rule rule;
  };

  /// An operand of a node.
  struct Use {
    int node;
    int operand;
  };

  struct Value {
    int node;
    int result;
    Shape shape;
    DType dtype;
    bool needs_grad;
    /// It is a parameter or a view of one, whose gradient passes unreduced.
    bool is_weight_view = false;
    std::vector<Use> uses = {};
  };

  struct Node {
    enum class Kind : uint8_t { parameter, input, op, redistribution };

    Kind kind;
    int anchor;
    /// As plans and pins name it.
    std::string name;
    /// Values, or -1 for a constant.
    std::vector<int> operands = {};
    std::vector<int> results = {};
    int call = -1;
    /// Of a redistribution that the program asks for.
    Layout target = {};

    /// What it saves for backward: operands, results, and other tensors.
    Dims saved_operands = {};
    Dims saved_results = {};
    bool saves_others = false;
    bool can_recompute = false;
  };

  const Call& call_of(const Node& node) const { return calls[node.call]; }
  /// Whether only the layout of that operand counts.
  bool is_layout_only(Use use) const;
  int block_of(const Node& node) const { return anchors[node.anchor].block; }

  std::vector<Call> calls;
  /// Each comes after its operands.
  std::vector<Node> nodes;
  std::vector<Value> values;
  std::vector<Steering::Anchor> anchors;
  /// The graph is that of the first micro-batch.
  int micro_batches = 1;
  /// Whether the optimizers make their state in the first step, which so is not the fullest.
  bool grows_in_first_step = false;
};

/// Runs the step inside `Trial::run`, with everything replicated.
StepGraph list_step(const Trial& trial, const ModelOutline& outline, const DeviceMesh& mesh);

}  // namespace tessera::detail
