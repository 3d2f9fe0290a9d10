#pragma once

// What each elementwise op means, written once for every device.

#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>
#include <utility>

#include "tessera/base/reduce_op.h"

#ifdef __CUDACC__
#define TESSERA_HOST_DEVICE __host__ __device__
#else
#define TESSERA_HOST_DEVICE
#endif

namespace tessera::detail {

// clang-format off
enum class MapOp : uint8_t {
  // For integers and floats.
  neg, abs, sign, relu, floor, isnan, logical_not,
  add, sub, mul, pow, maximum, minimum, eq, ne, lt, le, gt, ge, logical_and, logical_or,
  logical_xor, remainder, floor_divide, where,
  // For integers only.
  bitwise_and, bitwise_or, bitwise_xor,
  // For floats only.
  div, scaled_product,                               // a * b * c
  relu_backward,                                     // of (result, gradient)
  reciprocal, sqrt, rsqrt, exp, expm1, log, log1p, sin, cos, tanh, erf, sigmoid, silu, gelu, gelu_tanh,
  silu_backward, gelu_backward, gelu_tanh_backward,  // of (x, gradient)
  scaled_exp_difference,                             // exp(a - b) * c
  swiglu,                                            // silu(a) * b
  swiglu_backward,                                   // by a, of (a, b, gradient)
  // For floats only, and in rare_math.h.
  tan, asin, acos, atan, sinh, cosh, asinh, acosh, atanh, exp2, log2, log10, ceil, round, trunc,
  erfc, erfinv, lgamma, digamma, trigamma, atan2, hypot, logaddexp,
  count
};
// clang-format on

constexpr bool needs_floats(MapOp op) { return op >= MapOp::div; }

/// The ops from this one on are compiled for double alone, and work in that for every dtype.
constexpr MapOp kFirstRareOp = MapOp::tan;
constexpr bool is_rare(MapOp op) { return op >= kFirstRareOp && op < MapOp::count; }

template <class T>
TESSERA_HOST_DEVICE constexpr bool is_nan(T x) {
  if constexpr (std::is_floating_point_v<T>) return std::isnan(x);
  return false;
}

/// Integers add and multiply as unsigned ones, which wrap where signed overflow is undefined.
template <class T>
constexpr auto wrapping(T x) {
  return static_cast<std::conditional_t<std::is_integral_v<T>, uint64_t, T>>(x);
}

/// With a negative exponent, the power truncated towards zero.
TESSERA_HOST_DEVICE inline int64_t integer_power(int64_t base, int64_t exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  uint64_t power = 1;
  auto square = static_cast<uint64_t>(base);
  for (auto bits = static_cast<uint64_t>(exponent); bits != 0; bits >>= 1, square *= square) {
    if (bits & 1) power *= square;
  }
  return static_cast<int64_t>(power);
}

/// Python's quotient and remainder: the quotient rounds down, so the remainder has the divisor's
/// sign. Ops refuse an integer divisor of zero before it gets here.
template <class T>
TESSERA_HOST_DEVICE std::pair<T, T> floor_division(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    if (b == 0 || b == -1) return {T(-wrapping(a)), 0};
    const bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
    return {a / b - T(rounded_up), a % b + (rounded_up ? b : 0)};
  } else {
    const T rest = std::fmod(a, b);
    if (b == 0) return {a / b, rest};
    const bool rounded_up = rest != 0 && (rest < 0) != (b < 0);
    return {std::round((a - rest) / b) - T(rounded_up), rounded_up ? rest + b : rest};
  }
}

/// The ops that are built from exp, tanh and erf. `T` is a float type `F`, or a vector of
/// them that has these functions.
template <MapOp op, class F, class T>
TESSERA_HOST_DEVICE T transcendental(const T& a, [[maybe_unused]] const T& b,
                                     [[maybe_unused]] const T& c) {
  using enum MapOp;
  const auto exp_of = [](const T& x) -> T {
    using std::exp;
    return exp(x);
  };
  const auto tanh_of = [](const T& x) -> T {
    using std::tanh;
    return tanh(x);
  };
  const auto erf_of = [](const T& x) -> T {
    using std::erf;
    return erf(x);
  };
  [[maybe_unused]] constexpr F kSqrtHalf = 0.70710678118654752440;
  [[maybe_unused]] constexpr F kSqrtTwoOverPi = 0.79788456080286535588;
  [[maybe_unused]] constexpr F kCubic = 0.044715;
  [[maybe_unused]] constexpr F kOne = 1;
  [[maybe_unused]] constexpr F kHalf = 0.5;
  if constexpr (op == exp) return exp_of(a);
  if constexpr (op == tanh) return tanh_of(a);
  if constexpr (op == erf) return erf_of(a);
  if constexpr (op == sigmoid) return kOne / (kOne + exp_of(-a));
  if constexpr (op == silu) return a / (kOne + exp_of(-a));
  if constexpr (op == gelu) return kHalf * a * (kOne + erf_of(a * kSqrtHalf));
  if constexpr (op == scaled_exp_difference) return exp_of(a - b) * c;
  if constexpr (op == silu_backward) {
    const T s = kOne / (kOne + exp_of(-a));
    return b * s * (kOne + a * (kOne - s));
  }
  if constexpr (op == swiglu) return a / (kOne + exp_of(-a)) * b;
  if constexpr (op == swiglu_backward) return transcendental<silu_backward, F, T>(a, b * c, c);
  if constexpr (op == gelu_backward) {
    const T density = kHalf * kSqrtTwoOverPi * exp_of(-kHalf * a * a);
    return b * (kHalf * (kOne + erf_of(a * kSqrtHalf)) + a * density);
  }
  if constexpr (op == gelu_tanh || op == gelu_tanh_backward) {
    const T t = tanh_of(kSqrtTwoOverPi * (a + kCubic * a * a * a));
    if constexpr (op == gelu_tanh) return kHalf * a * (kOne + t);
    const T slope = kSqrtTwoOverPi * (kOne + 3 * kCubic * a * a);
    return b * kHalf * (kOne + t + a * (kOne - t * t) * slope);
  }
}

constexpr bool is_transcendental(MapOp op) {
  return op == MapOp::exp || (op >= MapOp::tanh && op < kFirstRareOp);
}

/// `op` of up to three values of a compute type. Truth values are 0 and 1.
template <MapOp op, class T>
TESSERA_HOST_DEVICE T apply(T a, [[maybe_unused]] T b, [[maybe_unused]] T c) {
  using enum MapOp;
  constexpr bool kFloat = std::is_floating_point_v<T>;
  if constexpr (op == neg) return T(-wrapping(a));
  if constexpr (op == abs && kFloat) return std::abs(a);
  if constexpr (op == abs && !kFloat) return a < 0 ? T(-wrapping(a)) : a;
  if constexpr (op == sign) return T(a > 0) - T(a < 0);
  if constexpr (op == relu) return a < 0 ? T(0) : a;
  if constexpr (op == floor && kFloat) return std::floor(a);
  if constexpr (op == floor && !kFloat) return a;
  if constexpr (op == isnan) return T(is_nan(a));
  if constexpr (op == logical_not) return T(a == 0);
  if constexpr (op == add) return T(wrapping(a) + wrapping(b));
  if constexpr (op == sub) return T(wrapping(a) - wrapping(b));
  if constexpr (op == mul) return T(wrapping(a) * wrapping(b));
  if constexpr (op == pow && kFloat) return std::pow(a, b);
  if constexpr (op == pow && !kFloat) return integer_power(a, b);
  if constexpr (op == maximum) return a > b || is_nan(a) ? a : b;
  if constexpr (op == minimum) return a < b || is_nan(a) ? a : b;
  if constexpr (op == eq) return T(a == b);
  if constexpr (op == ne) return T(a != b);
  if constexpr (op == lt) return T(a < b);
  if constexpr (op == le) return T(a <= b);
  if constexpr (op == gt) return T(a > b);
  if constexpr (op == ge) return T(a >= b);
  if constexpr (op == logical_and) return T(a != 0 && b != 0);
  if constexpr (op == logical_or) return T(a != 0 || b != 0);
  if constexpr (op == logical_xor) return T((a != 0) != (b != 0));
  if constexpr (op == bitwise_and && !kFloat) return a & b;
  if constexpr (op == bitwise_or && !kFloat) return a | b;
  if constexpr (op == bitwise_xor && !kFloat) return a ^ b;
  if constexpr (op >= bitwise_and && op <= bitwise_xor && kFloat) return 0;
  if constexpr (op == remainder) return floor_division(a, b).second;
  if constexpr (op == floor_divide) return floor_division(a, b).first;
  if constexpr (op == where) return a != 0 ? b : c;
  if constexpr (op == div) return a / b;
  if constexpr (op == scaled_product) return a * b * c;
  if constexpr (op == relu_backward) return a <= 0 ? T(0) : b;
  if constexpr (op == reciprocal) return 1 / a;
  if constexpr (op == sqrt) return std::sqrt(a);
  if constexpr (op == rsqrt) return 1 / std::sqrt(a);
  if constexpr (op == expm1) return std::expm1(a);
  if constexpr (op == log) return std::log(a);
  if constexpr (op == log1p) return std::log1p(a);
  if constexpr (op == sin) return std::sin(a);
  if constexpr (op == cos) return std::cos(a);
  if constexpr (is_transcendental(op)) return transcendental<op, T>(a, b, c);
}

/// The step of a reduction. Avg sums, and divides at the end.
constexpr MapOp step_of(ReduceOp op) {
  if (op == ReduceOp::max) return MapOp::maximum;
  if (op == ReduceOp::min) return MapOp::minimum;
  return op == ReduceOp::prod ? MapOp::mul : MapOp::add;
}

/// One step of a reduction, as `step_of` names it.
template <class T>
TESSERA_HOST_DEVICE T reduction_step(MapOp step, T a, T b) {
  if (step == MapOp::add) return apply<MapOp::add, T>(a, b, 0);
  if (step == MapOp::mul) return apply<MapOp::mul, T>(a, b, 0);
  return step == MapOp::maximum ? apply<MapOp::maximum, T>(a, b, 0)
                                : apply<MapOp::minimum, T>(a, b, 0);
}

}  // namespace tessera::detail
