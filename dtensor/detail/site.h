#pragma once

#include <vector>

#include "tessera/dtensor/recording.h"

namespace tessera::detail {

class AnyOp;

/// One call of `AnyOp::apply`.
struct OpCall {
  const AnyOp& op;
  const Operands& operands;
  const void* attributes;
  bool in_place;
};

/// Where a tensor stands in the step of a model that has a searched plan. Parameters and inputs get
/// one from the plan, and results inherit theirs. An op with such an operand is handed to it.
class Site {
 public:
  virtual ~Site() = default;

  /// Applies the op with `Recording::is_in_steered_op` set, and returns all its results.
  virtual std::vector<DTensor> steer(const OpCall& call) const = 0;
  /// Gives a site to `moved`, which the program has redistributed from `x`, the tensor at this one.
  virtual void follow(const DTensor& x, const DTensor& moved) const = 0;
};

}  // namespace tessera::detail
