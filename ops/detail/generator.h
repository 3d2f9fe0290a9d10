#pragma once

#include "tessera/base/rank_context.h"
#include "tessera/dtensor/dtensor.h"
#include "tessera/mesh/device_mesh.h"

namespace tessera::detail {

/// The state for the next draw on `mesh`. Some of its ranks may have drawn on a smaller mesh
/// without the others knowing, so all go on from the highest count. The same message compares their
/// seeds.
GeneratorState next_draw(std::string_view op, const DeviceMesh& mesh);

/// Refuses a draw for `x` if that is a rank's part of a larger tensor. Its global indices are not
/// known here, so all parts would get the same numbers.
void check_is_whole(std::string_view op, const DTensor& x);

/// The same for a draw of `shape` on `mesh`, if inside `local_map` that has a shard's extent.
void check_is_whole(std::string_view op, const Shape& shape, const DeviceMesh& mesh);

}  // namespace tessera::detail
