#pragma once

#include <functional>

#include "tessera/ops/detail/support.h"

namespace tessera::detail {

/// Calls `make` with the layout for `placements`, which may be empty, less any pending reduction,
/// and then gives its result those placements.
DTensor make_placed(std::string_view op, const Shape& shape, const DeviceMesh& mesh,
                    const Placements& placements,
                    const std::function<DTensor(const Layout&)>& make);

}  // namespace tessera::detail
