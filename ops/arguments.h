#pragma once

#include <optional>

#include "tessera/dtensor/dtensor.h"

namespace tessera {

struct TensorOptions {
  /// By default what the values call for: float32, int64 or bool.
  std::optional<DType> dtype = {};
};

struct ValuesAndIndices {
  DTensor values;
  DTensor indices;
};

}  // namespace tessera
