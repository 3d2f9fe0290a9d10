#pragma once

#include <memory>
#include <vector>

#include "tessera/dtensor/recording.h"

namespace tessera::detail {

struct Node;

/// One result of a node.
struct Edge {
  std::shared_ptr<Node> node;
  int result = 0;
};

/// Leaves whose gradients are reduced together.
struct GradientUnit {
  /// Is called once a pass has given them all that it has for them.
  std::function<void()> on_complete;
};

/// A recorded op, or a leaf.
struct Node {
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
    std::vector<std::function<DTensor(const DTensor&)>> hooks = {};
  };

  Node(Kind kind, std::string_view name);
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  ~Node();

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

  /// Of a leaf.
  DTensor grad;
  /// Whether `grad` still lies as it arrived.
  bool put_off = false;
  std::shared_ptr<const Placements> given;
  std::shared_ptr<const GradientUnit> unit;
};

void record_as(Node::Kind kind, std::string_view name, const Operands& results,
               const Operands& operands, GradientFunction gradient);

}  // namespace tessera::detail
