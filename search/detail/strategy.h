#pragma once

#include <vector>

#include "tessera/search/detail/prices.h"

namespace tessera::detail {

/// How a strategy takes an operand, or gives a result.
struct Port {
  const Prices::Known* value;
  /// How the gradient comes out of it or goes in; null if none does.
  const Prices::Known* gradient = nullptr;
  /// The op adds its gradient to a parameter's rows itself, so nothing may come between the two.
  bool needs_leaf = false;

  bool operator==(const Port&) const = default;
};

/// One way to run a node of the step, with what that costs a rank.
struct Strategy {
  /// The port of a constant has no value.
  std::vector<Port> operands = {};
  std::vector<Port> results = {};
  double forward_seconds = 0;
  double backward_seconds = 0;
  /// The part of both in which it waits for its own collectives.
  double waiting_seconds = 0;
  /// Saved for backward, apart from operands and results.
  double saved_bytes = 0;
  /// The most that it holds beside its operands, in either pass.
  double working_bytes = 0;

  /// The rest is of a parameter or an input, and for the whole step.
  struct Storage {
    MeshDimSet fully_sharded = {};
    MeshDimSet optimizer_sharded = {};
    /// Of collectives that run beside the computing, and of all else.
    double overlapped_seconds = 0;
    double seconds = 0;
    /// Held all the time, from its gradient's coming, and only while its block runs.
    double resident_bytes = 0;
    double gradient_bytes = 0;
    double gathered_bytes = 0;
  };
  Storage storage = {};
};

using Strategies = std::vector<Strategy>;

}  // namespace tessera::detail
