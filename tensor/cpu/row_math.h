#pragma once

#include <cstdint>

#include "tessera/tensor/detail/scalar_math.h"

namespace tessera::detail::cpu {

/// out[i] = op(a[i], b[i], c[i]). Unused inputs must be readable too, and `out` may be an input.
template <class T>
using RowFunction = void (*)(int64_t count, const T* a, const T* b, const T* c, T* out);

/// For int64_t, float and double. An element's result does not depend on its place in the row.
template <class T>
RowFunction<T> row_function(MapOp op);

/// x[i] = exp(x[i] - shift). Returns their sum.
float exponentiate(float* x, int64_t count, float shift);
double exponentiate(double* x, int64_t count, double shift);

/// Folds `term(i)` for each i in [0, count) into `start`, which must be neutral for `step`. It
/// keeps a vector of running values, which is both faster and more exact than one.
template <MapOp step, class T, class Term>
T fold(T start, int64_t count, const Term& term) {
  constexpr int kLanes = 128 / sizeof(T);
  T total = start;
  int64_t i = 0;
  if (count >= kLanes) {
    T lanes[kLanes];
    for (T& lane : lanes) lane = start;
    for (; i + kLanes <= count; i += kLanes) {
#pragma omp simd
      for (int l = 0; l < kLanes; ++l) lanes[l] = apply<step, T>(lanes[l], term(i + l), 0);
    }
    for (int width = kLanes / 2; width > 0; width /= 2) {
      for (int l = 0; l < width; ++l) lanes[l] = apply<step, T>(lanes[l], lanes[l + width], 0);
    }
    total = lanes[0];
  }
  for (; i < count; ++i) total = apply<step, T>(total, term(i), 0);
  return total;
}

template <class T>
T dot(const T* a, const T* b, int64_t count) {
  return fold<MapOp::add>(T(0), count, [&](int64_t i) { return a[i] * b[i]; });
}

}  // namespace tessera::detail::cpu
