#pragma once

#include "tessera/ops/arguments.h"

namespace tessera::detail {

enum class Resampling : uint8_t { nearest, linear, average };

/// Gives `dim` another extent. Each new element is a weighted sum of a few neighbouring old ones.
DTensor resample(const DTensor& x, int dim, int64_t extent, Resampling method);

}  // namespace tessera::detail
