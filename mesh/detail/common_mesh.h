#pragma once

// Tensors on different slices of one root meet on a mesh that has the dims of both. Along the dims
// that its own mesh lacks, a tensor counts as replicated.

#include <optional>

#include "tessera/mesh/device_mesh.h"
#include "tessera/placements/layout.h"

namespace tessera::detail {

/// The smallest mesh in which each dim of `a` and `b` is a product of dims, if there is one.
std::optional<DeviceMesh> common_mesh(const DeviceMesh& a, const DeviceMesh& b);

/// The same, or the later of two stages of a pipeline, or an error in the name of `op`.
DeviceMesh require_common_mesh(std::string_view op, const DeviceMesh& a, const DeviceMesh& b);

/// `mesh` and the other slices like it, one after another along a new first dim; or `mesh` itself,
/// if it has all the ranks of its root. It is the same on all of them.
DeviceMesh with_other_slices(const DeviceMesh& mesh);

/// The layout on `common` in which every rank holds what it holds on `mesh`.
Layout lift(const Layout& layout, const DeviceMesh& mesh, const DeviceMesh& common);

}  // namespace tessera::detail
