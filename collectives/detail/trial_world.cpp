#include "tessera/collectives/detail/trial_world.h"

#include "tessera/base/detail/format.h"
#include "tessera/base/rank_context.h"

namespace tessera::detail {

std::optional<World>& trial_world() {
  struct Trying {
    std::optional<World> world;
  };
  return RankContext::current().state<Trying>().world;
}

void refuse_outside_trial(std::string_view op, const World& world) {
  if (!trial_world() || *trial_world() == world) return;
  fail(
      "find_plan: {} uses a mesh or a tensor from outside the step, or from an earlier call of it. "
      "The search runs each call on a mesh of its own: take tensors from search::input, make them "
      "on "
      "x.mesh(), add other models to this one, and make new optimizers in options.optimizer",
      op);
}

}  // namespace tessera::detail
