#pragma once

#include "tessera/collectives/world.h"
#include "tessera/placements/hardware.h"

namespace tessera {

/// Plans meshes on the device of `hardware`, and on `meta`, with its prices. A model that is given
/// to `set_cost_model` wins. All ranks call it, and figures that differ between them are an error.
void set_hardware(const World& world, const Hardware& hardware);

}  // namespace tessera
