#pragma once

#include "tessera/base/rank_context.h"

namespace tessera::detail {

/// Whether the rank's collectives now sum the gradients of parameters. Those are worth float32 on a
/// back end that would round a half type at each hop.
inline bool& sums_gradients() {
  struct State {
    bool active = false;
  };
  return RankContext::current().state<State>().active;
}

/// NCCL rounds at each hop, so in a larger group the terms of a half type travel as float32.
inline int most_members_for_halves() { return sums_gradients() ? 2 : 8; }

}  // namespace tessera::detail
