#pragma once

#include <cstdint>
#include <vector>

#include "tessera/base/shape.h"
#include "tessera/dtensor/detail/ties.h"

namespace tessera::detail {

/// The inputs of the `local_map` that a rank is in.
struct MappedShards {
  /// Of this rank's parts of those that are cut.
  std::vector<Shape> shapes;
  /// `RankContext::seedings` at the start of the call.
  int64_t seedings = -1;
  /// The inputs, and the results of the collectives so far. Null outside a call.
  Ties* ties = nullptr;
  /// The groups of those collectives.
  std::vector<Communicator> groups = {};
};

}  // namespace tessera::detail
