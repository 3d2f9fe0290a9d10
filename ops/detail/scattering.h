#pragma once

#include "tessera/ops/detail/support.h"

namespace tessera::detail {

/// The reverse of `gather`: zeros, to which each element of `source` is added at its `index` along
/// `dim`. That dim is as long as `like`, and cut like it.
DTensor scatter_into_zeros(const DTensor& like, int dim, const DTensor& index,
                           const DTensor& source);

/// The same for any reduction, with its identities in place of zeros and with the shape of `x`.
/// Only a sum, and a product without zeros, have the right gradient.
DTensor scattered(const DTensor& x, int dim, const DTensor& index, const DTensor& source,
                  ReduceOp op);

/// Checks the operands of a scatter, and gives the part of `source` that `index` covers.
DTensor source_for(std::string_view op, const DTensor& x, int dim, const DTensor& index,
                   const DTensor& source);

}  // namespace tessera::detail
