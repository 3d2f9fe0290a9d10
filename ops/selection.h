#pragma once

// Ops whose shapes depend on values. What they select stays on its rank, so the result is cut into
// pieces of unequal sizes. They wait for the device, and a capture or a dry run refuses them.

#include "tessera/ops/arguments.h"

namespace tessera {

/// The elements at which `mask` is true, in row-major order. The two broadcast.
DTensor masked_select(const DTensor& x, const DTensor& mask);
/// The reverse: `x` with those elements replaced by the first ones of `source`.
DTensor masked_scatter(const DTensor& x, const DTensor& mask, const DTensor& source);
/// A row of coordinates for each element that is not zero.
DTensor nonzero(const DTensor& x);

/// The distinct elements in ascending order. As in PyTorch, each NaN is distinct.
DTensor unique(const DTensor& x);

struct UniqueOptions {
  bool return_inverse = false;
  bool return_counts = false;
};
struct UniqueResults {
  DTensor values;
  /// Where each element of `x` stands in `values`. It is undefined unless asked for, as is
  /// `counts`.
  DTensor inverse = {};
  DTensor counts = {};
};
UniqueResults unique(const DTensor& x, const UniqueOptions& options);

}  // namespace tessera
