#pragma once

#include "tessera/dtensor/detail/tensor_types.h"
#include "tessera/dtensor/dtensor.h"

namespace tessera::detail {

/// The layout in which the ranks of `mesh` hold pieces of these types, or an error that names a
/// rank whose piece does not fit.
Layout layout_of_pieces(std::string_view op, const std::vector<TensorType>& pieces,
                        const DeviceMesh& mesh, const Placements& placements);

}  // namespace tessera::detail
