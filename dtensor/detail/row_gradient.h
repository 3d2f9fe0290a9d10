#pragma once

// A table's gradient may be kept as the rows that were looked up, so that a step costs what the
// batch does and not what the table does. To everyone but an optimizer that asks, it is an ordinary
// dense tensor, made when it is first needed.

#include "tessera/dtensor/detail/graph.h"
#include "tessera/dtensor/op_definition.h"
#include "tessera/tensor/detail/local_bags.h"

namespace tessera::detail {

struct RowGradient {
  /// Of this rank's shard of the leaf.
  local::SparseRows rows;
  /// What `grad()` has handed out. One rank alone may ask for it, so it takes the place of `rows`
  /// only if it is written to, which all ranks do together.
  DTensor dense = {};
};

/// The leaf behind an operand, if this pass may add rows to it; else null.
Node* leaf_for_rows(const OpBackward& backward, int operand);
void add_rows(Node& leaf, const local::SparseRows& rows);

/// The whole gradient of `x`, if that is still a list of rows; else null.
const local::SparseRows* rows_of_gradient(const DTensor& x);

/// The gradient of `leaf`, in whichever form it is kept.
const DTensor& dense_gradient(Node& leaf);
/// Moves any rows to `leaf.grad`, before that is added to.
void make_gradient_dense(Node& leaf);

}  // namespace tessera::detail
