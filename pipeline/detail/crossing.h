#pragma once

#include <vector>

#include "tessera/dtensor/detail/graph.h"

namespace tessera::detail {

/// A tensor that goes from one stage to a later one, in one micro-batch.
struct Crossing {
  int from;
  int to;
  Layout layout;
  DType dtype;
  /// Whether the loss depends on it, so that a gradient comes back.
  bool has_gradient = false;
};

/// What a rank learns of a micro-batch by passing through all stages. Every rank learns the same.
struct Outline {
  /// In the order of the program.
  std::vector<Crossing> crossings;
  /// The leaves that get a gradient and lie on the ranks of several stages.
  std::vector<std::shared_ptr<Node>> shared_leaves;
  Shape loss_shape;
  DType loss_dtype = DType::float32;
};

}  // namespace tessera::detail
