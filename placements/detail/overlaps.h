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
///
/// If 3 ranks hold {0 1}, {2 3} and {4 5}, the shard {1 2 3} overlaps rank 0 at its positions {0}
/// and rank 1 at {1 2}.
std::vector<Overlap> overlaps(const Layout& layout, const Selection& shard, const Coordinate& at,
                              MeshDimSet varied);

/// The mesh dims along which data must move to get from the cuts of `source` to those of `target`.
/// It leaves out replicas, so each rank takes from the nearest copy and all copies share the load.
///
/// For [8] on a mesh [2, 2], from [Shard(0), Shard(0)] to [Shard(0), Replicate] this returns {1}:
/// the ranks with {0 1} and {2 3} both want {0 1 2 3}, and need nothing from the other half.
MeshDimSet moving_dims(const Layout& source, const Layout& target);

/// The elements that a rank holds, on average.
double mean_held(const Layout& layout);
/// The elements of its target shard that a rank lacks, on average. It is exact up to 256 ranks, and
/// beyond that estimated from a sample that is the same on all of them.
double mean_lacking(const Layout& source, const Layout& target);

}  // namespace tessera::detail
