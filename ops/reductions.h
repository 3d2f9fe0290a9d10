#pragma once

// A reduction over a cut dim gives a Partial, or exchanges statistics; it never gathers the dim.

#include "tessera/ops/arguments.h"

namespace tessera {

/// Integers and bool give int64.
DTensor sum(const DTensor& x, const DimList& dims = {}, const ReduceOptions& options = {});
DTensor prod(const DTensor& x, const DimList& dims = {}, const ReduceOptions& options = {});
DTensor mean(const DTensor& x, const DimList& dims = {}, const ReduceOptions& options = {});
/// They keep NaN. Ties share the gradient equally.
DTensor amax(const DTensor& x, const DimList& dims = {}, const ReduceOptions& options = {});
DTensor amin(const DTensor& x, const DimList& dims = {}, const ReduceOptions& options = {});
/// The same of all elements. With a dim, they are in sorting.h and also give indices.
DTensor max(const DTensor& x);
DTensor min(const DTensor& x);
DTensor any(const DTensor& x, const DimList& dims = {}, const ReduceOptions& options = {});
DTensor all(const DTensor& x, const DimList& dims = {}, const ReduceOptions& options = {});

/// Running sums. Along a cut dim, ranks exchange the totals of their runs.
DTensor cumsum(const DTensor& x, int dim);

}  // namespace tessera
