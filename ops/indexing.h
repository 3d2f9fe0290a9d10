#pragma once

// Indices are int64 or int32, from 0 up. A rank that sees one out of range throws. Looking up in a
// cut dim gives a Partial: each rank answers for its own indices, and with zeros for the others.

#include <optional>

#include "tessera/ops/arguments.h"

namespace tessera {

struct LookupOptions {
  /// A row that gets no gradient.
  std::optional<int64_t> padding_idx = {};
  /// The gradient travels, and is kept, as the rows that were looked up. It is for a table that is
  /// much larger than a batch.
  bool sparse = false;
};
/// The rows of `weight` at `indices`.
DTensor embedding(const DTensor& indices, const DTensor& weight, const LookupOptions& options = {});

/// `index` has one dim, and picks whole slices.
DTensor index_select(const DTensor& x, int dim, const DTensor& index);
DTensor index_add(const DTensor& x, int dim, const DTensor& index, const DTensor& source);

/// `index` has the dims of `x`, and picks single elements.
DTensor gather(const DTensor& x, int dim, const DTensor& index);
DTensor scatter_add(const DTensor& x, int dim, const DTensor& index, const DTensor& source);
/// Where an index stands twice, the later element wins.
DTensor scatter(const DTensor& x, int dim, const DTensor& index, const TensorOrScalar& source);

struct ScatterReduceOptions {
  /// Whether an element of `x` that gets others counts among them.
  bool include_self = true;
};
/// Combines each element with those of `source` that `index` sends to it. `ReduceOp::avg` is
/// PyTorch's "mean".
DTensor scatter_reduce(const DTensor& x, int dim, const DTensor& index, const DTensor& source,
                       ReduceOp op, const ScatterReduceOptions& options = {});

/// An int64 tensor with one more dim, of `classes`, that is 1 at each index.
DTensor one_hot(const DTensor& indices, int64_t classes);

struct BincountOptions {
  /// What each element counts for; by default 1.
  DTensor weights = {};
  int64_t minlength = 0;
};
/// How often each value from 0 to the largest occurs.
DTensor bincount(const DTensor& values, const BincountOptions& options = {});

}  // namespace tessera
