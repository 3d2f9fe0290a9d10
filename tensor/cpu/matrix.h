#pragma once

#include <cstdint>

#include "tessera/base/shape.h"

namespace tessera::detail::cpu {

/// The half types, as they lie in memory.
enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};

/// A matrix in memory: rows of stride 1 that are `leading` apart, or the transpose of that.
template <class T>
struct Matrix {
  const T* data;
  int64_t leading;
  bool transposed = false;

  Matrix transpose() const { return {data, leading, !transposed}; }
  /// The part that starts at this element.
  Matrix from(int64_t row, int64_t column) const {
    return {data + (transposed ? column * leading + row : row * leading + column), leading,
            transposed};
  }
};

/// c = alpha * a * b, or c += that, with a [m, k], b [k, n] and a row-major c. No extent is zero.
template <class T, class B = T, class A = T>
struct Product {
  int64_t m;
  int64_t n;
  int64_t k;
  Matrix<A> a;
  Matrix<B> b;
  T* c;
  int64_t c_leading;
  T alpha = 1;
  bool accumulate = false;

  /// The products that give a part of c.
  Product rows(int64_t begin, int64_t end) const {
    return {end - begin,           n,         k,     a.from(begin, 0), b,
            c + begin * c_leading, c_leading, alpha, accumulate};
  }
  Product columns(int64_t begin, int64_t end) const {
    return {m, end - begin, k, a, b.from(0, begin), c + begin, c_leading, alpha, accumulate};
  }
  /// The product of the indices [begin, end) of the summed dim.
  Product terms(int64_t begin, int64_t end) const {
    return {m, n, end - begin, a.from(0, begin), b.from(begin, 0), c, c_leading, alpha, accumulate};
  }
};

/// On one thread, for operands that are in the cache.
void multiply_cached(const Product<float>& product);
void multiply_cached(const Product<double>& product);

// These four run on one thread. `B` is float or a half type.

/// For an `a` that is not transposed.
template <class B>
void multiply_few_rows(const Product<float, B>& product);
template <class B>
void multiply_in_tiles(const Product<float, B>& product);
/// For a large one.
void multiply_packed(const Product<float>& product);
void multiply_with_eigen(const Product<double>& product);

/// Whether oneDNN is there, and faster than `multiply_packed` on this processor.
bool prefers_onednn();
/// False in a build without oneDNN, or on a processor that it has no kernel for.
bool multiply_with_onednn(const Product<float>& product, int threads);
/// Whether oneDNN is there, and this processor multiplies bfloat16 without widening it.
bool has_bfloat16_instructions();
bool multiply_with_onednn(const Product<float, BFloat16, BFloat16>& product, int threads);

}  // namespace tessera::detail::cpu
