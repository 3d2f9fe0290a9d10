#pragma once

#include <cstdint>
#include <utility>
#include <vector>

namespace tessera::detail {

/// The inputs of the `local_map` that a rank is in.
struct MappedShards {
  /// Each dim that is cut, with the extent of this rank's part.
  std::vector<std::pair<int, int64_t>> parts;
  /// `RankContext::seedings` at the start of the call.
  int64_t seedings = -1;
};

}  // namespace tessera::detail
