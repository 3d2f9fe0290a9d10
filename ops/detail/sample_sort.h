#pragma once

#include "tessera/ops/detail/support.h"

namespace tessera::detail {

/// A stable sort along a dim that is cut. No rank holds much more than its share at any time, and
/// the results are cut into consecutive pieces. It records no gradient.
ValuesAndIndices sort_across_ranks(const DTensor& x, int dim, bool descending);

/// Undoes a sort: each element of `sorted` goes to its index in `order`, which along `dim` holds
/// every index once.
DTensor unsort(const DTensor& sorted, const DTensor& order, int dim);

}  // namespace tessera::detail
