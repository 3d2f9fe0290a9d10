#pragma once

// Ops that say where a tensor should lie by pointing to another. So a captured graph holds no
// layout, and follows those of the inputs that it is given.

#include <optional>

#include "tessera/dtensor/dtensor.h"
#include "tessera/dtensor/op_attributes.h"

namespace tessera::detail {

/// Zeros of uint8 without memory that are cut like `x`, or one dim that is cut like its `dim`.
/// Rules pin such an operand.
DTensor like(const DTensor& x, std::optional<int> dim = {});

/// The same for a layout that the program states. A replay on a mesh of another shape replicates.
DTensor like(const DeviceMesh& mesh, const Layout& layout);

/// `x` on the mesh and with the cuts of `model`, for `op`. If it `keeps_pending`, also with the
/// pending reduction of `model`; else with none.
DTensor laid_out_like(std::string_view op, const DTensor& x, const DTensor& model,
                      bool keeps_pending = false);

/// The values of that op, for a model with this mesh and layout. Nothing is recorded or captured.
DTensor lay_out(std::string_view op, const DTensor& x, const DeviceMesh& mesh, const Layout& layout,
                bool keeps_pending);

/// The attributes of an op with a layout that the program states.
struct StatedLayout {
  Layout layout;

  void describe(AttributeWriter& writer) const { writer.for_kernel("layout", layout); }
  bool fits(const DeviceMesh& mesh) const { return mesh.shape() == layout.mesh_shape(); }
};

}  // namespace tessera::detail
