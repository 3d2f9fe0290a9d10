#pragma once

#include "tessera/base/rank_context.h"
#include "tessera/mesh/device_mesh.h"

namespace tessera::detail {

/// The state for the next draw on `mesh`. Some of its ranks may have drawn on a smaller mesh
/// without the others knowing, so all go on from the highest count. The same message compares their
/// seeds.
GeneratorState next_draw(std::string_view op, const DeviceMesh& mesh);

}  // namespace tessera::detail
