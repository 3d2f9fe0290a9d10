#pragma once

#include "tessera/ops/detail/support.h"

namespace tessera::detail {

/// The reverse of `gather`: zeros, to which each element of `source` is added at its `index` along
/// `dim`. That dim is as long as `like`, and cut like it.
DTensor scatter_into_zeros(const DTensor& like, int dim, const DTensor& index,
                           const DTensor& source);

}  // namespace tessera::detail
