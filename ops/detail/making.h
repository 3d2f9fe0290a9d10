#pragma once

#include <functional>

#include "tessera/ops/detail/support.h"

namespace tessera::detail {

/// For an op that makes a tensor cut like its operand, of the dtype that is its first attribute.
Rule factory_rule(const Signature& call);

/// Calls `make` with a tensor that is cut as `placements` say, which may be empty, and then gives
/// its result those placements.
DTensor make_placed(std::string_view op, const Shape& shape, const DeviceMesh& mesh,
                    const Placements& placements,
                    const std::function<DTensor(const DTensor&)>& make);

}  // namespace tessera::detail
