#pragma once

#include <vector>

#include "tessera/collectives/communicator.h"

namespace tessera::detail {

/// What ranks tell each other of a tensor before any of its data moves.
struct TensorType {
  bool defined;
  DType dtype;
  Shape shape;
};

/// The type of each member's `x`, which may be undefined.
std::vector<TensorType> gather_types(std::string_view op, const Communicator& group,
                                     const Tensor& x);

}  // namespace tessera::detail
