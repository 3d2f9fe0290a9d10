#pragma once

// The elementwise ops that few programs spend their time in, for every device and in double alone.

#include <numbers>

#include "tessera/tensor/detail/scalar_math.h"

namespace tessera::detail {

TESSERA_HOST_DEVICE inline double log_add_exp(double a, double b) {
  // Two equal infinities have no difference.
  if (a == b) return a + std::numbers::ln2;
  return (a > b ? a : b) + std::log1p(std::exp(-std::abs(a - b)));
}

/// By Halley's method, which triples the right digits with each step.
TESSERA_HOST_DEVICE inline double inverse_erf(double y) {
  constexpr double kSlopeAtZero = 2 * std::numbers::inv_sqrtpi;
  const double size = std::abs(y);
  if (!(size < 1)) return size == 1 ? y * HUGE_VAL : std::numeric_limits<double>::quiet_NaN();
  // In the tails erf rounds to 1, so erfc is solved, from Winitzki's approximation.
  const bool is_tail = size > 0.5;
  double x = size / kSlopeAtZero;
  if (is_tail) {
    constexpr double kFit = 0.147;
    const double logarithm = std::log((1 - size) * (1 + size));
    const double middle = 2 / (std::numbers::pi * kFit) + logarithm / 2;
    x = std::sqrt(std::sqrt(middle * middle - logarithm / kFit) - middle);
  }
  for (int step = 0; step < 3; ++step) {
    const double excess = is_tail ? (1 - size) - std::erfc(x) : std::erf(x) - size;
    x -= excess / (kSlopeAtZero * std::exp(-x * x) + x * excess);
  }
  return std::copysign(x, y);
}

TESSERA_HOST_DEVICE inline double log_gamma(double x) {
#ifdef __CUDA_ARCH__
  return std::lgamma(x);
#else
  // The plain function writes the sign to a global, for which threads would race.
  int sign = 0;
  return lgamma_r(x, &sign);
#endif
}

// The first two derivatives of lgamma. Each reflects a negative x, steps up to where its asymptotic
// series has all digits, and sums that.

constexpr double kGammaSeriesFrom = 16;

TESSERA_HOST_DEVICE inline double digamma_of(double x) {
  if (x == 0) return -1 / x;
  double total = 0;
  if (x < 0) {
    const double fraction = x - std::rint(x);
    if (fraction == 0) return std::numeric_limits<double>::quiet_NaN();
    total = -std::numbers::pi / std::tan(std::numbers::pi * fraction);
    x = 1 - x;
  }
  while (x < kGammaSeriesFrom) total -= 1 / x++;
  const double r = 1 / (x * x);
  return total + std::log(x) - 0.5 / x -
         r * (1. / 12 - r * (1. / 120 - r * (1. / 252 - r * (1. / 240 - r / 132))));
}

TESSERA_HOST_DEVICE inline double trigamma_of(double x) {
  const bool reflects = x < 0;
  const double pole =
      reflects ? std::numbers::pi / std::sin(std::numbers::pi * (x - std::rint(x))) : 0;
  if (std::isnan(pole)) return pole;
  if (reflects) x = 1 - x;
  double total = 0;
  while (x < kGammaSeriesFrom) {
    total += 1 / (x * x);
    ++x;
  }
  const double r = 1 / (x * x);
  total +=
      r / 2 + (1 + r * (1. / 6 - r * (1. / 30 - r * (1. / 42 - r * (1. / 30 - r * 5 / 66))))) / x;
  return reflects ? pole * pole - total : total;
}

/// What `apply` is for the other ops.
template <MapOp op>
TESSERA_HOST_DEVICE double apply_rare(double a, [[maybe_unused]] double b) {
  using enum MapOp;
  if constexpr (op == tan) return std::tan(a);
  if constexpr (op == asin) return std::asin(a);
  if constexpr (op == acos) return std::acos(a);
  if constexpr (op == atan) return std::atan(a);
  if constexpr (op == sinh) return std::sinh(a);
  if constexpr (op == cosh) return std::cosh(a);
  if constexpr (op == asinh) return std::asinh(a);
  if constexpr (op == acosh) return std::acosh(a);
  if constexpr (op == atanh) return std::atanh(a);
  if constexpr (op == exp2) return std::exp2(a);
  if constexpr (op == log2) return std::log2(a);
  if constexpr (op == log10) return std::log10(a);
  if constexpr (op == ceil) return std::ceil(a);
  if constexpr (op == trunc) return std::trunc(a);
  if constexpr (op == erfc) return std::erfc(a);
  if constexpr (op == round) return std::rint(a);
  if constexpr (op == erfinv) return inverse_erf(a);
  if constexpr (op == lgamma) return log_gamma(a);
  if constexpr (op == digamma) return digamma_of(a);
  if constexpr (op == trigamma) return trigamma_of(a);
  if constexpr (op == atan2) return std::atan2(a, b);
  if constexpr (op == hypot) return std::hypot(a, b);
  if constexpr (op == logaddexp) return log_add_exp(a, b);
}

}  // namespace tessera::detail
