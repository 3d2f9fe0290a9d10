#pragma once

// For groups that span hosts with several members each. A member exchanges with those on its host,
// and to its counterparts: the members at its position on the other hosts. Data thus crosses to
// each other host once, and not once for each member there.

#include "tessera/collectives/messages/schedule.h"

namespace tessera::detail {

/// Reduces all members' `terms` for this one into `target`: first on each host, then across them.
std::vector<Phase> reduce_in_two_levels(const std::vector<Piece>& terms, const Region& target,
                                        const HostGrid& hosts, int rank);

/// Brings each member's `own` data to the `places` for it on all others.
std::vector<Phase> gather_in_two_levels(const Region& own, const std::vector<Piece>& places,
                                        const HostGrid& hosts, int rank);

}  // namespace tessera::detail
