// Picks the way to multiply by the sizes and dtypes.

#include <optional>
#include <vector>

#include "tessera/tensor/cpu/cpu_kernels.h"
#include "tessera/tensor/cpu/matrix.h"
#include "tessera/tensor/cpu/parallel.h"
#include "tessera/tensor/detail/widened_blocks.h"

namespace tessera::detail::cpu {
namespace {

/// Up to so many rows of a, reading b takes longer than the arithmetic.
constexpr int64_t kFewRows = 4;
/// Up to so many, a stays in the cache while b passes once.
constexpr int64_t kSomeRows = 96;
/// Up to so many columns of b, packing a costs more than it gains.
constexpr int64_t kFewColumns = 32;
/// Multiplications for each step of a simple loop, as `parallel_for` counts work.
constexpr int64_t kMultiplications = 8;

/// The longest summed dims that the kernels get. Each then adds about a thousand times in a row:
/// whole panels, vectors of a dot product, or four rows of b.
constexpr int64_t kLongestInTiles = 65536;
constexpr int64_t kLongestDot = 16384;
constexpr int64_t kLongestInRows = 4096;

/// Halves a longer summed dim, so that the error grows only with the logarithm of its length.
template <class T, class B>
void multiply_in_halves(const Product<T, B>& p, int64_t longest,
                        void (*kernel)(const Product<T, B>&)) {
  if (p.k <= longest) return kernel(p);
  multiply_in_halves(p.terms(0, p.k / 2), longest, kernel);
  std::vector<T> sums(p.m * p.n);
  Product<T, B> second = p.terms(p.k / 2, p.k);
  second.c = sums.data();
  second.c_leading = p.n;
  second.accumulate = false;
  multiply_in_halves(second, longest, kernel);
  for (int64_t i = 0; i < p.m; ++i) {
    for (int64_t j = 0; j < p.n; ++j) p.c[i * p.c_leading + j] += sums[i * p.n + j];
  }
}

template <class B>
void multiply_by_rows(const Product<float, B>& p) {
  multiply_in_halves(p, p.b.transposed ? kLongestDot : kLongestInRows, multiply_few_rows<B>);
}

void multiply_alone(const Product<int64_t>& p) {
  for (int64_t i = 0; i < p.m; ++i) {
    for (int64_t j = 0; j < p.n; ++j) {
      uint64_t sum = 0;
      for (int64_t l = 0; l < p.k; ++l) {
        sum += wrapping(*p.a.from(i, l).data) * wrapping(*p.b.from(l, j).data);
      }
      int64_t& c = p.c[i * p.c_leading + j];
      c = static_cast<int64_t>(wrapping(p.accumulate ? c : 0) + wrapping(p.alpha) * sum);
    }
  }
}

void multiply_alone(const Product<double>& p) { multiply_with_eigen(p); }

template <class B>
void multiply_alone(const Product<float, B>& p) {
  if (p.m <= kFewRows && !p.a.transposed) return multiply_by_rows(p);
  if constexpr (std::is_same_v<B, float>) {
    if (p.n == 1 && p.c_leading == 1 && (p.b.transposed || p.b.leading == 1)) {
      return multiply_by_rows<B>(
          {1, p.m, p.k, {p.b.data, p.k}, p.a.transpose(), p.c, p.m, p.alpha, p.accumulate});
    }
  }
  constexpr int64_t kRows = 3 * kSomeRows;
  for (int64_t first = 0; first < p.m; first += kRows) {
    multiply_in_tiles(p.rows(first, std::min(first + kRows, p.m)));
  }
}

template <class T, class B>
void multiply(const Product<T, B>& p) {
  if constexpr (std::is_same_v<B, float>) {
    if (p.m > kSomeRows && p.n > kFewRows && prefers_onednn() &&
        multiply_with_onednn(p, threads_for(p.m * p.n * p.k / kMultiplications))) {
      return;
    }
  }
  // Each thread streams its own part of the larger operand.
  const int64_t work = std::max(p.k, std::min(p.m, p.n) * p.k / kMultiplications);
  parallel_for(std::max(p.m, p.n), work, [&](int64_t begin, int64_t end) {
    const Product<T, B> part = p.m > p.n ? p.rows(begin, end) : p.columns(begin, end);
    if constexpr (std::is_same_v<B, float>) {
      if (p.m > kSomeRows && p.n > kFewColumns) return multiply_packed(part);
    }
    multiply_alone(part);
  });
}

/// The last two dims of `x` as a matrix, if their strides allow it.
template <class T>
std::optional<Matrix<T>> as_matrix(const Tensor& x) {
  for (const bool transposed : {false, true}) {
    const int along = transposed ? 1 : 2;
    const int across = transposed ? 2 : 1;
    const int64_t width = x.shape()[along];
    const int64_t leading = x.shape()[across] == 1 ? width : x.strides()[across];
    if ((width == 1 || x.strides()[along] == 1) && leading >= width) {
      return Matrix<T>{input<T>(x), leading, transposed};
    }
  }
  return std::nullopt;
}

/// The product of the first matrices of a batch, if their strides allow it.
template <class T, class B, class A = T>
std::optional<Product<T, B, A>> first_product(const Tensor& a, const Tensor& b, bool adds,
                                              const Tensor& out) {
  const std::optional<Matrix<A>> left = as_matrix<A>(a);
  const std::optional<Matrix<B>> right = as_matrix<B>(b);
  if (!left || !right) return std::nullopt;
  const int64_t n = b.shape()[2];
  return {{a.shape()[1], n, a.shape()[2], *left, *right, output<T>(out), n, 1, adds}};
}

/// False if the operands must be widened after all.
bool multiply_bfloat16(const Tensor& a, const Tensor& b, bool adds, const Tensor& sums) {
  if (a.dtype() != DType::bfloat16 || b.dtype() != DType::bfloat16 ||
      sums.dtype() != DType::float32 || a.shape()[0] != 1 || !has_bfloat16_instructions()) {
    return false;
  }
  const auto p = first_product<float, BFloat16, BFloat16>(a, b, adds, sums);
  return p && multiply_with_onednn(*p, threads_for(p->m * p->n * p->k / kMultiplications));
}

template <class T, class B = T>
void gemm_as(const Tensor& a, const Tensor& b, bool adds, const Tensor& out) {
  const std::optional<Product<T, B>> first = first_product<T, B>(a, b, adds, out);
  if (!first) {
    return gemm_as<T, B>(as_matrix<T>(a) ? a : a.clone(), as_matrix<B>(b) ? b : b.clone(), adds,
                         out);
  }
  const auto products = [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      Product<T, B> product = *first;
      product.c += i * product.m * product.n;
      product.a.data += i * a.strides()[0];
      product.b.data += i * b.strides()[0];
      if constexpr (std::is_integral_v<T>) {
        multiply(product);
      } else {
        multiply_in_halves(product, kLongestInTiles, multiply<T, B>);
      }
    }
  };
  // Products that cannot be shared out evenly are each cut among the threads.
  const int64_t batch = a.shape()[0];
  const int64_t work = first->m * first->n * first->k / kMultiplications;
  const int64_t even = batch - batch % threads_for(work);
  parallel_for(even, work, products);
  products(even, batch);
}

/// The fewest nearly equal parts of at most `most` indices.
std::vector<Run> parts_of(int64_t extent, int64_t most) {
  const int64_t size = ceil_div(extent, ceil_div(extent, most));
  std::vector<Run> parts;
  for (int64_t begin = 0; begin < extent; begin += size)
    parts.push_back({begin, std::min(begin + size, extent)});
  return parts;
}

Tensor block_of(const Tensor& x, Run batch, Run rows, Run columns) {
  return x.narrow(0, batch.begin, batch.size())
      .narrow(1, rows.begin, rows.size())
      .narrow(2, columns.begin, columns.size());
}

}  // namespace

void multiply_cached(const Product<float>& product) { multiply_alone(product); }

void multiply_cached(const Product<double>& product) { multiply_alone(product); }

void CpuKernels::gemm(const Tensor& a, const Tensor& b, bool adds, const Tensor& out) const {
  const DType compute = compute_type(out.dtype());
  if (a.dtype() == compute && b.dtype() == compute && out.dtype() == compute)
    return with_compute_type(compute, [&]<class T>(T) { gemm_as<T>(a, b, adds, out); });
  // Few rows widen b in registers, and so read it once.
  const bool widens_b =
      !is_half(b.dtype()) || compute != DType::float32 || a.shape()[1] > kSomeRows;
  const auto multiply_block = [&](const Tensor& left, const Tensor& right, bool onto,
                                  const Tensor& sums) {
    if (widens_b && multiply_bfloat16(left, right, onto, sums)) return;
    if (widens_b)
      return with_compute_type(compute, [&]<class T>(T) {
        gemm_as<T>(left.to(compute), right.to(compute), onto, sums);
      });
    right.dtype() == DType::bfloat16 ? gemm_as<float, BFloat16>(left.to(compute), right, onto, sums)
                                     : gemm_as<float, Float16>(left.to(compute), right, onto, sums);
  };
  const int64_t m = a.shape()[1];
  const int64_t n = b.shape()[2];
  const int64_t k = a.shape()[2];
  const int64_t largest = std::max({m * k, k * n, m * n});
  const int64_t side = widens_b ? kSideOfWidenedBlock : largest;
  const int64_t together =
      std::max<int64_t>(kSideOfWidenedBlock * kSideOfWidenedBlock / largest, 1);
  for (const Run batch : parts_of(a.shape()[0], together)) {
    for (const Run rows : parts_of(m, side)) {
      for (const Run columns : parts_of(n, side)) {
        const Tensor place = block_of(out, batch, rows, columns);
        const bool is_direct = out.dtype() == compute && place.is_contiguous();
        const Tensor sums = is_direct ? place : Tensor::empty(place.shape(), compute);
        if (adds && !is_direct) copy(place, sums);
        for (const Run terms : parts_of(k, side))
          multiply_block(block_of(a, batch, rows, terms), block_of(b, batch, terms, columns),
                         adds || terms.begin > 0, sums);
        if (!is_direct) copy(sums, place);
      }
    }
  }
}

}  // namespace tessera::detail::cpu
