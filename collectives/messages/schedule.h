#pragma once

// The algorithms: a collective as phases of messages. The simulator and MPI run the same ones, so
// they give the same bits, and neither needs a communicator for each group.

#include <optional>
#include <vector>

#include "tessera/collectives/detail/backend.h"

namespace tessera::detail {

/// Reduces the rank's own term and those received, in the members' order, into the dense `target`.
struct Reduction {
  Region own;
  Region target;
};

/// Messages that may all travel at once. With a reduction, what is received are its terms.
struct Phase {
  std::vector<Piece> sends;
  std::vector<Piece> receives;
  std::optional<Reduction> reduction;
};

/// One member's phases. In the first, every member hears from the one before it, so that no
/// difference between their descriptions can go unseen.
std::vector<Phase> schedule(Collective&& collective, const Ticket& ticket);

}  // namespace tessera::detail
