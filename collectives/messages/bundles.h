#pragma once

// Gathers and scatters of small pieces. In each node of the tree one member holds the pieces of all
// below it, in one buffer, so the root has a few messages for each level and not one for each peer.

#include "tessera/collectives/messages/member_tree.h"
#include "tessera/collectives/messages/phase.h"

namespace tessera::detail {

/// `counts` has the elements of each member's piece. `regions` has, by member, where the root keeps
/// those pieces, and on any other member only where it keeps its own. The root's own does not move.
/// Unless it `gathers`, it scatters.
Phases bundled_transfer(const MemberTree& tree, int rank, int root, bool gathers,
                        const std::vector<int64_t>& counts, const std::vector<Region>& regions,
                        const Tensor& like);

}  // namespace tessera::detail
