#pragma once

#include <algorithm>

#include "tessera/base/runs.h"

namespace tessera::detail {

/// That part of `whole`, which is cut into `parts` chunks of whole units. The last may be short or
/// empty.
inline Run chunk_of_run(Run whole, int64_t unit, int64_t parts, int64_t part) {
  const int64_t size = ceil_div(whole.size() / unit, parts) * unit;
  const int64_t begin = std::min(whole.begin + part * size, whole.end);
  return {begin, std::min(begin + size, whole.end)};
}

}  // namespace tessera::detail
