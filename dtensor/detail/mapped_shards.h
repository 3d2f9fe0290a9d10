#pragma once

#include <cstdint>
#include <vector>

#include "tessera/base/shape.h"

namespace tessera::detail {

/// The inputs of the `local_map` that a rank is in.
struct MappedShards {
  /// Of this rank's parts of those that are cut.
  std::vector<Shape> shapes;
  /// `RankContext::seedings` at the start of the call.
  int64_t seedings = -1;
};

}  // namespace tessera::detail
