#pragma once

#include <cstdint>
#include <utility>

namespace tessera::detail {

using Preference = std::pair<bool, double>;

/// A key that sorts ways to run a step: those that fit by their time, then the others by their
/// size.
inline Preference preference(double seconds, int64_t peak_bytes, double most_bytes) {
  const auto bytes = static_cast<double>(peak_bytes);
  return bytes <= most_bytes ? Preference(false, seconds) : Preference(true, bytes);
}

}  // namespace tessera::detail
