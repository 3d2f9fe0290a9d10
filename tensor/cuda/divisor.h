#pragma once

#include <bit>
#include <cstdint>

namespace tessera::detail::cuda {

/// Divides numbers from 0 to 2^31 - 1 by one that the host knows, with a product and a shift. A GPU
/// has no instruction for the division itself.
class Divisor {
 public:
  Divisor() = default;
  /// From 1 to 2^31 - 1. The factor is 2^shift / divisor, rounded up. That adds less than
  /// 1 / divisor to any quotient, and so cannot carry it to the next whole number.
  explicit Divisor(int64_t divisor)
      : shift_(31 + static_cast<int>(std::bit_width(static_cast<uint64_t>(divisor - 1)))),
        factor_(static_cast<uint32_t>(((uint64_t{1} << shift_) + divisor - 1) / divisor)) {}

  constexpr int quotient(int number) const {
    return static_cast<int>(uint64_t{factor_} * static_cast<uint32_t>(number) >> shift_);
  }

 private:
  int shift_ = 0;
  uint32_t factor_ = 1;
};

}  // namespace tessera::detail::cuda
