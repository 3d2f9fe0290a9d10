// Decoding is bound by reading the weights, so each code is read once, and widened in a register.

#include <bit>

#include "tessera/tensor/cpu/cpu_kernels.h"
#include "tessera/tensor/cpu/parallel.h"
#include "tessera/tensor/cpu/vector.h"

namespace tessera::detail::cpu {
namespace {

constexpr int kVectorsInGroup = kQuantizedGroup / kLanes<float>;

[[gnu::always_inline]] inline Floats load_codes(const uint8_t* from) {
#if defined(__AVX512F__)
  return _mm512_cvtepi32_ps(
      _mm512_cvtepu8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
#elif defined(__AVX2__)
  return _mm256_cvtepi32_ps(
      _mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
#else
  Vector<uint8_t, kLanes<float> > codes;
  std::memcpy(&codes, from, sizeof codes);
  return __builtin_convertvector(codes, Floats);
#endif
}

/// Calls `with_vector(column, place in its group, weights)` for the whole groups of one row, and
/// `with_one(column, weight)` for the columns before and after them.
template <class WithVector, class WithOne>
[[gnu::always_inline]] inline void for_each_weight(const QuantizedRows& rows, int64_t row,
                                                   const WithVector& with_vector,
                                                   const WithOne& with_one) {
  const int64_t width = rows.codes.shape()[1];
  const uint8_t* codes = input<uint8_t>(rows.codes) + row * rows.codes.strides()[0];
  const uint16_t* scales = input<uint16_t>(rows.scales) + row * rows.scales.shape()[1];
  const auto scale_at = [&](int64_t column) {
    return std::bit_cast<float>(
        uint32_t{scales[static_cast<uint64_t>(rows.first + column) / kQuantizedGroup]} << 16U);
  };
  const auto one_by_one = [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i)
      with_one(i, static_cast<float>(codes[i] - kZeroCode) * scale_at(i));
  };
  int64_t column = std::min(width, -rows.first & (kQuantizedGroup - 1));
  one_by_one(0, column);
  for (; column + kQuantizedGroup <= width; column += kQuantizedGroup) {
    // A code and a scale have 8 bits each, so this rounds nothing.
    const float scale = scale_at(column);
    const float zero = scale * kZeroCode;
    for (int v = 0; v < kVectorsInGroup; ++v) {
      const int64_t at = column + v * kLanes<float>;
      with_vector(at, v, load_codes(codes + at) * scale - zero);
    }
  }
  one_by_one(column, width);
}

/// Adds the products of `kRows` rows of `x` and one row of weights to a column of `out`.
template <int kRows>
void add_products(const float* x, const QuantizedRows& rows, int64_t row, float* out) {
  const int64_t width = rows.codes.shape()[1];
  // One row needs several sums to keep the multipliers busy.
  constexpr int kSums = kRows == 1 ? kVectorsInGroup : 1;
  Floats sums[kRows][kSums] = {};
  float edges[kRows] = {};
  for_each_weight(
      rows, row,
      [&](int64_t at, int place, Floats weights) {
        for (int r = 0; r < kRows; ++r)
          sums[r][place % kSums] += weights * load(x + r * width + at);
      },
      [&](int64_t at, float weight) {
        for (int r = 0; r < kRows; ++r) edges[r] += weight * x[r * width + at];
      });
  for (int r = 0; r < kRows; ++r) {
    for (int i = 1; i < kSums; ++i) sums[r][0] += sums[r][i];
    out[r * rows.codes.shape()[0]] += sum_of_lanes<float>(sums[r][0]) + edges[r];
  }
}

}  // namespace

void CpuKernels::quantized_product(const Tensor& x, const QuantizedRows& rows,
                                   const Tensor& out) const {
  constexpr int kRowsTogether = 4;
  const int64_t m = x.size(0);
  const int64_t k = x.size(1);
  const int64_t n = out.size(1);
  parallel_for(n, m * k, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      int64_t i = 0;
      for (; i + kRowsTogether <= m; i += kRowsTogether) {
        add_products<kRowsTogether>(input<float>(x) + i * k, rows, row,
                                    output<float>(out) + i * n + row);
      }
      for (; i < m; ++i)
        add_products<1>(input<float>(x) + i * k, rows, row, output<float>(out) + i * n + row);
    }
  });
}

void CpuKernels::dequantize(const QuantizedRows& rows, const Tensor& out) const {
  const int64_t width = out.size(1);
  parallel_for(out.size(0), width, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      float* to = output<float>(out) + row * width;
      for_each_weight(
          rows, row,
          [to](int64_t at, int /*place*/, Floats weights) { store<float>(weights, to + at); },
          [to](int64_t at, float weight) { to[at] = weight; });
    }
  });
}

}  // namespace tessera::detail::cpu
