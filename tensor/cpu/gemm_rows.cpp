// A few rows times a matrix, as in decoding. Memory bounds it, so the matrix is read once, as it
// lies and in several streams.

#include <algorithm>

#include "tessera/tensor/cpu/halves.h"

namespace tessera::detail::cpu {
namespace {

constexpr int kStreams = 4;

/// c[j] for `kCount` columns of a transposed b, `gap` columns apart, and one dense row `a`.
template <int kCount, class B>
void dot_products(const Product<float, B>& p, const float* a, const B* b, int64_t gap, float* c) {
  Floats sums[kCount] = {};
  in_vectors<float>(p.k, [&](int64_t l, int64_t n) {
    if (l % (kLineBytes / sizeof(B)) == 0) {
#pragma GCC unroll 8
      for (int j = 0; j < kCount; ++j) prefetch_stream(b + j * gap * p.b.leading + l);
    }
    const Floats x = load(a + l, n);
#pragma GCC unroll 8
    for (int j = 0; j < kCount; ++j) sums[j] += x * load(b + j * gap * p.b.leading + l, n);
  });
#pragma GCC unroll 8
  for (int j = 0; j < kCount; ++j) {
    c[j * gap] = (p.accumulate ? c[j * gap] : 0) + p.alpha * sum_of_lanes<float>(sums[j]);
  }
}

/// Each stream runs through a stretch of its own, which keeps the prefetcher ahead of short rows.
template <class B>
[[gnu::flatten]] void by_dot_products(const Product<float, B>& p) {
  const int64_t gap = p.n / kStreams;
  const auto columns = [&]<int kCount>(std::integral_constant<int, kCount>, int64_t j) {
    for (int64_t i = 0; i < p.m; ++i) {
      dot_products<kCount>(p, p.a.data + i * p.a.leading, p.b.data + j * p.b.leading, gap,
                           p.c + i * p.c_leading + j);
    }
  };
  for (int64_t j = 0; j < gap; ++j) columns(std::integral_constant<int, kStreams>(), j);
  for (int64_t j = gap * kStreams; j < p.n; ++j) columns(std::integral_constant<int, 1>(), j);
}

/// Adds `kCount` rows of b, `gap` rows apart, to every row of c.
template <int kCount, class B>
void add_rows(const Product<float, B>& p, int64_t first, int64_t gap) {
  const B* b = p.b.data + first * p.b.leading;
  const int64_t apart = gap * p.b.leading;
  for (int64_t i = 0; i < p.m; ++i) {
    float factors[kCount];
    for (int l = 0; l < kCount; ++l)
      factors[l] = p.alpha * p.a.data[i * p.a.leading + first + l * gap];
    float* c = p.c + i * p.c_leading;
    in_vectors<float>(p.n, [&](int64_t j, int64_t n) {
      Floats sum = {};
#pragma GCC unroll 8
      for (int l = 0; l < kCount; ++l) sum += factors[l] * load(b + l * apart + j, n);
      store(load(c + j, n) + sum, c + j, n);
    });
  }
}

template <class B>
[[gnu::flatten]] void by_adding_rows(const Product<float, B>& p) {
  for (int64_t i = 0; !p.accumulate && i < p.m; ++i) std::fill_n(p.c + i * p.c_leading, p.n, 0.0F);
  const int64_t gap = p.k / kStreams;
  for (int64_t l = 0; l < gap; ++l) add_rows<kStreams>(p, l, gap);
  for (int64_t l = gap * kStreams; l < p.k; ++l) add_rows<1>(p, l, 0);
}

}  // namespace

template <class B>
void multiply_few_rows(const Product<float, B>& product) {
  product.b.transposed ? by_dot_products(product) : by_adding_rows(product);
}

template void multiply_few_rows(const Product<float>&);
template void multiply_few_rows(const Product<float, BFloat16>&);
template void multiply_few_rows(const Product<float, Float16>&);

}  // namespace tessera::detail::cpu
