#pragma once

#include <cstdint>

namespace tessera::detail {

/// A scatter adds so many terms to an element in its own type. It sums any later ones in float64
/// and adds that sum last, since a long float32 sum drifts. All devices do so, for the same bits.
constexpr int64_t kDirectTerms = 256;

}  // namespace tessera::detail
