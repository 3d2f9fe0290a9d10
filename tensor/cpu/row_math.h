#pragma once

#include <algorithm>
#include <cstdint>

#include "tessera/tensor/cpu/vector.h"
#include "tessera/tensor/detail/scalar_math.h"

namespace tessera::detail::cpu {

/// out[i] = op(a[i], b[i], c[i]). Unused inputs must be readable too, and `out` may be an input.
template <class T>
using RowFunction = void (*)(int64_t count, const T* a, const T* b, const T* c, T* out);

/// For int64_t, float and double. An element's result does not depend on its place in the row.
template <class T>
RowFunction<T> row_function(MapOp op);

/// Folds `term(i)` for each i in [0, count) into `start`, which must be neutral for `step`. It
/// keeps a vector of running values, which is both faster and more exact than one.
template <MapOp step, class T, class Term>
T fold(T start, int64_t count, const Term& term) {
  constexpr int kWidth = 128 / sizeof(T);
  T total = start;
  int64_t i = 0;
  if (count >= kWidth) {
    T lanes[kWidth];
    for (T& lane : lanes) lane = start;
    for (; i + kWidth <= count; i += kWidth) {
#pragma omp simd
      for (int l = 0; l < kWidth; ++l) lanes[l] = apply<step, T>(lanes[l], term(i + l), 0);
    }
    for (int width = kWidth / 2; width > 0; width /= 2) {
      for (int l = 0; l < width; ++l) lanes[l] = apply<step, T>(lanes[l], lanes[l + width], 0);
    }
    total = lanes[0];
  }
  for (; i < count; ++i) total = apply<step, T>(total, term(i), 0);
  return total;
}

/// The greatest of `top` and the row. It passes over NaN, which reaches a softmax through the
/// exponentials all the same.
template <class T>
T greatest(T top, const T* row, int64_t count) {
  Vector<T> tops[2] = {broadcast(top), broadcast(top)};
  int64_t i = 0;
  for (; i + 2 * kLanes<T> <= count; i += 2 * kLanes<T>) {
    for (int v = 0; v < 2; ++v) tops[v] = greater(tops[v], load(row + i + v * kLanes<T>));
  }
  for (; i < count; i += kLanes<T>) {
    tops[0] = greater(tops[0], first_lanes(load(row + i, count - i), count - i, top));
  }
  return fold_lanes<T>(greater(tops[0], tops[1]), greater);
}

/// The sum of `term(i)` for floats, block by block, so that a long row has a short one's error.
template <class T, class Term>
T sum_of(int64_t count, const Term& term) {
  constexpr int64_t kTerms = 8192;
  if (count <= kTerms) return fold<MapOp::add>(T(0), count, term);
  double total = 0;
  for (int64_t first = 0; first < count; first += kTerms) {
    total += fold<MapOp::add>(T(0), std::min(kTerms, count - first),
                              [&](int64_t i) { return term(first + i); });
  }
  return static_cast<T>(total);
}

template <class T>
T dot(const T* a, const T* b, int64_t count) {
  return sum_of<T>(count, [&](int64_t i) { return a[i] * b[i]; });
}

}  // namespace tessera::detail::cpu
