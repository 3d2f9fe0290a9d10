#pragma once

// These functions are part of the format, and can never change.

#include <cstdint>
#include <string_view>

#include "tessera/tensor/tensor.h"

namespace tessera::detail {

/// One-to-one in each argument, so that a change to a single element always shows in a sum.
constexpr uint64_t hash_element(uint64_t position, uint64_t bits) {
  uint64_t x = bits + (position + 1) * 0x9e3779b97f4a7c15ULL;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
  return x ^ (x >> 31);
}

/// The sum of `hash_element` over `part`, which is contiguous and holds the elements at `indices`
/// of a tensor of shape `whole`. Positions are global, so the sums of parts add up, however cut.
uint64_t checksum(const Tensor& part, const Selection& indices, const Shape& whole);
uint64_t checksum(std::string_view bytes);

}  // namespace tessera::detail
