#pragma once

#include <optional>
#include <string_view>

#include "tessera/collectives/world.h"

namespace tessera::detail {

/// The world of the dry run in which a search for a plan is trying a step, if it is.
std::optional<World>& trial_world();

/// Only one rank searches, so a step that used another world would change or wait on that rank
/// alone.
void refuse_outside_trial(std::string_view op, const World& world);

}  // namespace tessera::detail
