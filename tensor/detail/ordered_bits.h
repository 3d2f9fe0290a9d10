#pragma once

#include <cstring>

#include "tessera/tensor/detail/scalar_math.h"

namespace tessera::detail {

/// An unsigned number that ascends with `value`, or descends. NaN is the greatest value, and the
/// zeros are equal.
template <class T>
TESSERA_HOST_DEVICE uint64_t ordered_bits(T value, bool descending) {
  constexpr uint64_t kSign = uint64_t{1} << 63;
  uint64_t bits = UINT64_MAX;
  if constexpr (std::is_integral_v<T>) {
    bits = static_cast<uint64_t>(value) ^ kSign;
  } else if (!is_nan(value)) {
    const double wide = value == 0 ? 0.0 : static_cast<double>(value);
    std::memcpy(&bits, &wide, sizeof bits);
    bits = bits & kSign ? ~bits : bits | kSign;
  }
  return descending ? ~bits : bits;
}

}  // namespace tessera::detail
