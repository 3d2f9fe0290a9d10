#pragma once

#include "tessera/context_parallel/detail/arrangement.h"

namespace tessera::detail {

/// What the choice of a method depends on. All of it is the same on every rank.
struct AttentionCall {
  struct Matrix {
    Layout source;
    DType dtype;
  };

  /// Of q, k and v.
  std::vector<Layout> sources;
  DType dtype;
  Links links;
  Device device;
  bool causal;
  int64_t window;
  /// The bias and the mask, where there are any.
  std::vector<Matrix> matrices = {};
};

/// The forward pass of the busiest rank in `working`, with the way there and the way back to
/// `home`.
double attention_seconds(const AttentionCall& call, const Arrangement& working,
                         const Arrangement& home);

/// The bytes of q, k, v and the matrices that a rank has in `working` beyond those it has at
/// `home`.
double gathered_bytes(const AttentionCall& call, const Arrangement& working,
                      const Arrangement& home);

/// The most heads that a rank has.
int64_t most_heads(const Arrangement& arrangement, const Shape& mesh_shape);

}  // namespace tessera::detail
