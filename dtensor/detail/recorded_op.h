#pragma once

#include <memory>
#include <span>
#include <vector>

#include "tessera/dtensor/detail/graph.h"
#include "tessera/dtensor/op_definition.h"

namespace tessera::detail {

/// What a node keeps of an op's application, for its gradient.
struct RecordedOp {
  /// Gives the floating `results` a history, and saves what the wanted gradients use. `call` is
  /// null unless the kernel made them.
  static void record(const AnyOp& op, const void* attributes, const Operands& operands,
                     std::span<const DTensor> results, const Call* call);

  Gradients operator()(const Backward& backward) const;

  static const RecordedOp& of(const OpBackward& backward) { return backward.op_; }

  struct Value {
    Node::Result type;
    SavedTensor saved = {};
    bool is_saved = false;
  };

  /// The saved value at a position of `values`, as the gradient function gets it.
  DTensor restore(size_t position, const Edge& history) const;

  std::shared_ptr<const AnyOp> op;
  std::shared_ptr<const void> attributes;
  /// It owns this.
  Node* node;
  /// The operands, and then the results.
  std::vector<Value> values = {};
};

}  // namespace tessera::detail
