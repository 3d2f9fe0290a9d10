#pragma once

// A `Communicator`'s collectives for local values, as `to_local` gives them, with gradients of any
// order. Each is the exact derivative where the loss is the sum of the ranks' losses.
//
// Backward makes collectives too, so all members must come to each. Inside `local_map` they do,
// even one that ignores the result or passes a constant. Outside, every member must pass a value
// that needs a gradient and use the result, which may both be empty. A result of `local_map` that
// is equal on all members must be placed as `Partial(ReduceOp::avg)`, so that it counts once.

#include "tessera/dtensor/dtensor.h"

namespace tessera::differentiable {

/// Its gradient is the exchange in the other direction.
DTensor all_to_all(const DTensor& x, const Communicator& group, const Communicator::Rows& send_rows,
                   const Communicator::Rows& receive_rows);

/// These two are each other's gradients. `reduce_scatter` sums.
DTensor all_gather(const DTensor& x, const Communicator& group,
                   const Communicator::Rows& rows = {});
DTensor reduce_scatter(const DTensor& x, const Communicator& group,
                       const Communicator::Rows& rows = {});

/// A sum, which is its own gradient.
DTensor all_reduce(const DTensor& x, const Communicator& group);

/// Tells each member how many rows it will get from each, given how many this one sends to each.
Communicator::Rows exchange_counts(const Communicator& group, const Communicator::Rows& send_rows);

}  // namespace tessera::differentiable
