#pragma once

#include "tessera/ops/detail/support.h"

namespace tessera::detail {

/// The part of a shard, which holds the indices `held` of `dim`, that lies in `window`.
Selection window_selection(const Shape& shard, int dim, const Runs& held, const Window& window);

}  // namespace tessera::detail
