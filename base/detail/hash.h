#pragma once

#include <cstdint>

namespace tessera::detail {

/// Folds `value` into `seed`. Ranks compare these, so they must not depend on the process.
constexpr uint64_t mix(uint64_t seed, uint64_t value) {
  const uint64_t product = (seed ^ (value + 0x9e3779b97f4a7c15ULL)) * 0xd6e8feb86659fd93ULL;
  return product ^ (product >> 32);
}

template <class Range>
constexpr uint64_t mix_all(uint64_t seed, const Range& values) {
  seed = mix(seed, values.size());
  for (const auto& value : values) seed = mix(seed, static_cast<uint64_t>(value));
  return seed;
}

}  // namespace tessera::detail
