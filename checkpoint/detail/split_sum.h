#pragma once

#include <cstdint>

namespace tessera::detail {

/// A number of 64 bits in two halves, which an all-reduce of int64 adds without overflow.
struct SplitSum {
  void add(uint64_t term) {
    const uint64_t sum = wrapped() + term;
    high = static_cast<int64_t>(sum >> 32);
    low = static_cast<uint32_t>(sum);
  }
  __uint128_t exact() const { return (static_cast<__uint128_t>(high) << 32) + low; }
  uint64_t wrapped() const { return static_cast<uint64_t>(exact()); }

  int64_t high = 0;
  int64_t low = 0;
};

}  // namespace tessera::detail
