#pragma once

#include <string>

#include "tessera/tensor/tensor.h"

namespace tessera::detail {

/// The indices that are printed: all of a small tensor, and else the two ends of each long dim.
Selection printed_indices(const Shape& shape);

/// The text of a tensor of `shape`, of which `printed` holds those elements.
std::string tensor_text(const Tensor& printed, const Shape& shape);

}  // namespace tessera::detail
