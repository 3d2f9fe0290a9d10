#pragma once

#include "tessera/base/error.h"
#include "tessera/mesh/device_mesh.h"

namespace tessera::tools {

/// Reads `--mesh`.
inline std::vector<MeshDim> parse_training_mesh(const std::string& text) {
  std::vector<MeshDim> dims = parse_mesh_dims(text);
  for (const MeshDim& dim : dims) {
    if (dim.name == "dp" || dim.name == "fsdp" || dim.name == "cp" || dim.name == "tp") continue;
    throw Error("--mesh: there is no dim \"" + dim.name + "\"; use dp, fsdp, cp and tp");
  }
  return dims;
}

}  // namespace tessera::tools
