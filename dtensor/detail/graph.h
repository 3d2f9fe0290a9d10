#pragma once

#include <memory>
#include <vector>

#include "tessera/dtensor/recording.h"

namespace tessera::detail {

struct Node;
struct RowGradient;

/// One result of a node.
struct Edge {
  std::shared_ptr<Node> node;
  int result = 0;
};

/// A value of a graph that is being captured: a result of one of its nodes.
struct CapturedValue {
  /// Tells the captures apart. Zero stands for none.
  uint32_t capture = 0;
  int32_t node = 0;
  int32_t result = 0;

  bool operator==(const CapturedValue&) const = default;
};

/// Leaves whose gradients are reduced together.
struct GradientUnit {
  /// Is called once a pass has given them all that it has for them.
  std::function<void()> on_complete;
};

/// A recorded op, or a leaf.
struct Node : std::enable_shared_from_this<Node> {
  enum class Kind : uint8_t {
    /// Its results' gradients are first brought to their forward layouts.
    op,
    /// Its results' gradients pass in whatever layout they have.
    parameter_view,
    redistribution,
    leaf,
  };

  struct Result {
    DeviceMesh mesh;
    Layout layout;
    DType dtype;
    CapturedValue captured;
    std::vector<std::function<DTensor(const DTensor&)>> hooks = {};
  };

  Node(Kind kind, std::string_view name);
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  ~Node();

  static Result result_like(const DTensor& x);
  static std::shared_ptr<Node> leaf(const DTensor& x);

  Kind kind;
  std::string_view name;
  /// Where it was recorded, or for a leaf first used, if somebody was watching.
  std::string_view module;
  /// A node comes after its operands, and a rank's nodes come in the order of its program.
  uint64_t sequence;
  std::vector<Edge> operands;
  std::vector<Result> results;
  /// Empty once backward has freed it.
  GradientFunction gradient;
  /// Whether it runs with zeros when no gradient arrives, because other ranks may have one.
  bool always_runs = false;

  /// Its result has the elements of its operand, in their order.
  bool is_cast = false;
  /// Its gradient function may be called once for each operand, at no extra cost.
  bool is_product = false;
  /// What its gradient function gives is right, but must not be differentiated.
  bool once_differentiable = false;

  /// Of a leaf, which has at most one of the two.
  DTensor grad;
  std::shared_ptr<RowGradient> rows;
  /// Whether `grad` still lies as it arrived.
  bool put_off = false;
  std::shared_ptr<const Placements> given;
  std::shared_ptr<const GradientUnit> unit;
};

bool has_floating(const Operands& tensors);

/// A node without a gradient function yet. It becomes the history of the floating `results`, of
/// which there must be one.
Node& add_node(Node::Kind kind, std::string_view name, const Operands& results,
               const Operands& operands);

/// The kind of node for a view or cast of `x`.
Node::Kind kind_of_view(const DTensor& x);

/// Zeros without memory that stand for `value` where only its layout counts, in a capture too.
DTensor placeholder(const Node::Result& value);

}  // namespace tessera::detail
