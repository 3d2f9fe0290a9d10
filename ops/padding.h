#pragma once

#include "tessera/dtensor/rule.h"
#include "tessera/ops/arguments.h"

namespace tessera {

/// Adds so many indices at each end of `dim`, which `mode` fills. Each rank keeps one run of them.
DTensor pad(const DTensor& x, int dim, int64_t before, int64_t after, PadMode mode);

/// This rank's shard as a local value, with `widths[d]` more indices at both ends of each dim d.
/// Those come from the other ranks, or from `edge` beyond the tensor's ends, and their gradients go
/// back there. All ranks call it together. An empty shard gets zeros around it. Where a mesh dim
/// does not cut `x`, backward needs `grad_placements`, as for `to_local`.
DTensor with_halo(const DTensor& x, const Shape& widths, PadMode edge = PadMode::zeros,
                  const Placements& grad_placements = {});

}  // namespace tessera
