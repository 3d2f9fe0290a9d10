#pragma once

#include <vector>

#include "tessera/collectives/detail/collective.h"

namespace tessera::detail {

/// Reduces `count` terms into the dense `target`, whose dtype may differ from theirs. The rank's
/// `own` stands at `own_place` among them. The others are the phase's receives from
/// `first_received` on, whose regions are the target too. It shares no memory with what is sent,
/// nor with `own`.
struct Reduction {
  Region own;
  Region target;
  int first_received;
  int count;
  int own_place;
};

/// Messages that may all travel at once. Those between two members are listed in the same order on
/// both, in the phase of the same number.
struct Phase {
  /// Of what travels.
  DType dtype;
  /// About how many pieces a member sends. It is the same on all, since it bounds their parts.
  int width = 1;
  /// Whether it is a level of a tree that joins hosts.
  bool crosses_hosts = false;
  /// They come before the messages.
  std::vector<Copy> copies = {};
  std::vector<Piece> sends = {};
  std::vector<Piece> receives = {};
  /// If there are any, all that is received are their terms.
  std::vector<Reduction> reductions = {};
  /// Whether they complete the reduction. A mean is a sum until then.
  bool completes = true;
};

using Phases = std::vector<Phase>;

}  // namespace tessera::detail
