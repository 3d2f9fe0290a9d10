#pragma once

#include "tessera/ops/detail/support.h"

namespace tessera::detail {

/// Reduces the resolved `dims` and gives `dtype`. Avg divides by the global count and leaves a sum
/// pending. Max and min of nothing are their identities.
DTensor reduce(ReduceOp op, const DTensor& x, const Dims& dims, bool keepdim, DType dtype);

/// The sum or the mean over `dims`, which stay, in the compute type and with nothing pending.
DTensor row_total(ReduceOp op, const DTensor& x, const Dims& dims);

/// The result of a reduction, or its gradient, with the reduced dims back in place at extent 1.
DTensor with_kept_dims(const DTensor& reduced, const Dims& dims, bool keepdim);
/// The reverse: `kept` as the caller asked for it.
DTensor as_asked(const DTensor& kept, const Dims& dims, bool keepdim);

/// An op that marks a term of a product's gradient whose value and first derivative are right, but
/// not its second.
inline OpDefinition<>::Parts right_to_first_order(std::string_view op) {
  return {
      .name = op,
      .gradient = pass_gradient,
      .uses = uses_nothing(),
      .composition = [](const Tensors& x, NoAttributes) -> Tensors { return {x[0]}; },
      .once_differentiable = true,
  };
}

/// Refuses to pick an element from none.
void require_elements(std::string_view op, const DTensor& x, const Dims& dims);

}  // namespace tessera::detail
