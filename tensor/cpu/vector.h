#pragma once

// The widest vector that the kernels are compiled for.

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <type_traits>

#ifdef __AVX__
#include <immintrin.h>
#endif

namespace tessera::detail::cpu {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

constexpr int64_t kLineBytes = 64;

/// Prefetches the memory that a sequential read at `at` will soon reach. The processor's own
/// prefetcher does not look far enough ahead. A prefetch past the end cannot fault.
[[gnu::always_inline]] inline void prefetch_stream(const void* at) {
  constexpr int64_t kBytesAhead = 1024;
  __builtin_prefetch(static_cast<const std::byte*>(at) + kBytesAhead);
}

/// How far it is from `at` to the start of a cache line.
inline int64_t bytes_to_line(const std::byte* at) {
  return -reinterpret_cast<intptr_t>(at) & (kLineBytes - 1);
}

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T, int N>
struct VectorOf {
  using Type [[gnu::vector_size(N * sizeof(T))]] = T;
};
template <class T, int N = kLanes<T>>
using Vector = typename VectorOf<T, N>::Type;
using Floats = Vector<float>;

template <class T>
Vector<T> broadcast(T value) {
  return value - Vector<T>{};
}

/// The first `count` lanes; the others are zero, and their memory is not touched.
template <class T>
[[gnu::always_inline]] inline auto load(const T* from, int64_t count = kLanes<T>) {
  Vector<T> lanes = {};
  if (count >= kLanes<T>) {
    std::memcpy(&lanes, from, sizeof lanes);
    return lanes;
  }
  if constexpr (std::is_same_v<T, float>) {
#if defined(__AVX512F__)
    lanes = _mm512_maskz_loadu_ps((1U << count) - 1, from);
    return lanes;
#elif defined(__AVX__)
    lanes =
        _mm256_maskload_ps(from, __m256i(Vector<int32_t>{0, 1, 2, 3, 4, 5, 6, 7} < int32_t(count)));
    return lanes;
#endif
  }
  for (int64_t l = 0; l < count; ++l) lanes[l] = from[l];
  return lanes;
}

template <class T>
[[gnu::always_inline]] inline void store(Vector<T> lanes, T* to, int64_t count = kLanes<T>) {
  if (count >= kLanes<T>) {
    std::memcpy(to, &lanes, sizeof lanes);
    return;
  }
#ifdef __AVX512F__
  if constexpr (std::is_same_v<T, float>)
    return _mm512_mask_storeu_ps(to, (1U << count) - 1, lanes);
#endif
  T copy[kLanes<T>];
  std::memcpy(copy, &lanes, sizeof lanes);
  std::memcpy(to, copy, count * sizeof(T));
}

/// Calls `body(first, count)` for whole vectors and then for the rest.
template <class T, class Body>
[[gnu::always_inline]] inline void in_vectors(int64_t count, const Body& body) {
  int64_t i = 0;
  for (; i + kLanes<T> <= count; i += kLanes<T>) body(i, kLanes<T>);
  if (i < count) body(i, count - i);
}

/// `lanes` with `filler` after the first `count`.
template <class T>
Vector<T> first_lanes(Vector<T> lanes, int64_t count, T filler) {
  if (count >= kLanes<T>) return lanes;
  Vector<T> number;
  for (int l = 0; l < kLanes<T>; ++l) number[l] = static_cast<T>(l);
  return number < static_cast<T>(count) ? lanes : broadcast(filler);
}

/// Folds the lanes with `step`, which takes vectors of any length, by halving.
template <class T, int N = kLanes<T>, class Step>
T fold_lanes(Vector<T, N> lanes, const Step& step) {
  if constexpr (N == 2) {
    return step(T(lanes[0]), T(lanes[1]));
  } else {
    Vector<T, N / 2> halves[2];
    std::memcpy(halves, &lanes, sizeof lanes);
    return fold_lanes<T, N / 2>(step(halves[0], halves[1]), step);
  }
}

template <class T>
T sum_of_lanes(Vector<T> lanes) {
  return fold_lanes<T>(lanes, [](auto a, auto b) { return a + b; });
}

/// The greater of two; `a` if either is NaN.
inline constexpr auto greater = [](auto a, auto b) { return b > a ? b : a; };

/// exp(x) within two units in the last place. Results below the smallest normal float are zero,
/// and masks depend on that for -inf. If it is `kSmall`, x must be below 88, which saves a few
/// steps.
template <bool kSmall = false>
[[gnu::always_inline]] inline Floats exp_of(Floats x) {
  constexpr float kLowest = -87.3F;
  // Adding this leaves the nearest integer in the low bits, with the exponent's bias.
  constexpr float kRounder = 0x1.8p23F + 127;
  if constexpr (!kSmall) x = 89.0F < x ? broadcast(89.0F) : x;
  const Floats rounded = x * 1.44269504F + kRounder;
  const Floats n = rounded - kRounder;
  // exp(x) = 2^n exp(r), with ln 2 in two parts of which the first multiplies exactly.
  const Floats r = x - n * 0x1.62e4p-1F - n * 0x1.7f7d1cp-20F;
  Floats series = broadcast(1.38146e-3F);
  for (const float coefficient :
       {8.36871e-3F, 4.166839e-2F, 0.16666521F, 0.49999994F, 1.0F, 1.0F}) {
    series = series * r + coefficient;
  }
  using Bits = Vector<uint32_t>;
  Bits exponent = Bits(rounded) << 23U;
  if constexpr (!kSmall) {
    // 2^128 is no float, though part of it may be.
    const auto positive = n > 0.0F;
    series = positive ? series + series : series;
    exponent += Bits(positive) << 23U;
  }
  return x < kLowest ? Floats{} : series * Floats(exponent);
}

template <bool kSmall = false>
Vector<double> exp_of(Vector<double> x) {
  for (int l = 0; l < kLanes<double>; ++l) x[l] = __builtin_exp(x[l]);
  return x;
}

}  // namespace tessera::detail::cpu
