#pragma once

#include <vector>

#include "tessera/placements/layout.h"

namespace tessera::detail {

/// What the rank at `at` has in common with a given shard, as positions in that shard.
struct Overlap {
  Coordinate at;
  Selection positions;
};

/// The coordinates at which `layout` holds some of the global indices `shard`, among those that
/// differ from `at` only along `varied`. The work is that of the peers found plus the sizes of the
/// cuts of each dim, not their product.
std::vector<Overlap> overlaps(const Layout& layout, const Selection& shard, const Coordinate& at,
                              MeshDimSet varied);

/// The mesh dims along which data must move to get from the cuts of `source` to those of `target`.
/// It leaves out replicas, so each rank takes from the nearest copy and all copies share the load.
MeshDimSet moving_dims(const Layout& source, const Layout& target);

/// The elements that a rank holds, on average.
double mean_held(const Layout& layout);
/// The elements of its target shard that a rank lacks, on average. It is exact up to 256 ranks, and
/// beyond that estimated from a sample that is the same on all of them.
double mean_lacking(const Layout& source, const Layout& target);

}  // namespace tessera::detail
