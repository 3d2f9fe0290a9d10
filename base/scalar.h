#pragma once

#include <concepts>
#include <cstdint>

#include "tessera/base/dtype.h"

namespace tessera {

/// A plain number that remembers whether it is a bool, an integer or a float.
class Scalar {
 public:
  Scalar(bool value) : integer_(value), real_(value), dtype_(DType::boolean) {}
  template <std::integral T>
  Scalar(T value)
      : integer_(static_cast<int64_t>(value)),
        real_(static_cast<double>(value)),
        dtype_(DType::int64) {}
  template <std::floating_point T>
  Scalar(T value) : real_(static_cast<double>(value)), dtype_(DType::float64) {}

  /// bool, int64 or float64.
  DType dtype() const { return dtype_; }
  double real() const { return real_; }
  /// The exact value of a bool or an integer; zero for a float.
  int64_t integer() const { return integer_; }

 private:
  int64_t integer_ = 0;
  double real_;
  DType dtype_;
};

}  // namespace tessera
