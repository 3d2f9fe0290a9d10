#pragma once

#include <algorithm>

#include "tessera/mesh/device_mesh.h"

namespace tessera::detail {

inline bool has_dim(const DeviceMesh& mesh, std::string_view name) {
  return std::ranges::count(mesh.names(), name) > 0;
}

}  // namespace tessera::detail
