#include "tessera/inspect/hardware.h"

#include "tessera/checkpoint/detail/agreement.h"

namespace tessera {

void set_hardware(const World& world, const Hardware& hardware) {
  if (!world.is_dry_run()) detail::require_same(world, "set_hardware", {to_json(hardware)});
  detail::check_hardware(hardware, "set_hardware");
  detail::set_own_hardware(hardware);
}

}  // namespace tessera
