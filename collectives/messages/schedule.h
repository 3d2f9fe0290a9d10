#pragma once

// A collective as phases of messages. The simulator and MPI run the same ones, so they give the
// same bits, and neither needs a communicator for each group.

#include "tessera/collectives/detail/backend.h"
#include "tessera/collectives/messages/phase.h"

namespace tessera::detail {

/// One member's phases. In the first, every member hears from the one after it, whatever algorithm
/// each has chosen, so that no difference between their descriptions can go unseen.
Phases schedule(Collective&& collective, const Ticket& ticket);

}  // namespace tessera::detail
