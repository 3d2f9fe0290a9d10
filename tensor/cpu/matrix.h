#pragma once

#include <cstdint>

namespace tessera::detail::cpu {

/// A matrix in memory: rows of stride 1 that are `leading` apart, or the transpose of that.
template <class T>
struct Matrix {
  const T* data;
  int64_t leading;
  bool transposed = false;

  Matrix transpose() const { return {data, leading, !transposed}; }
};

/// c = alpha * a * b, or c += that, with a [m, k], b [k, n] and a row-major c.
template <class T>
struct Product {
  int64_t m;
  int64_t n;
  int64_t k;
  Matrix<T> a;
  Matrix<T> b;
  T* c;
  int64_t c_leading;
  T alpha = 1;
  bool accumulate = false;
};

/// Picks the fastest way for the sizes. For int64_t, float and double.
template <class T>
void multiply(const Product<T>& product);

/// With Eigen, on one thread. For float and double.
template <class T>
void multiply_with_eigen(const Product<T>& product);

/// With oneDNN, or with Eigen in a build without it.
void multiply_large(const Product<float>& product, int threads);

}  // namespace tessera::detail::cpu
