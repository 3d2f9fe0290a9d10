// Decoding is bound by reading the weights, so each code is read once, and widened in a register.

#include <bit>

#include "tessera/tensor/cpu/cpu_kernels.h"
#include "tessera/tensor/cpu/parallel.h"
#include "tessera/tensor/cpu/vector.h"

namespace tessera::detail::cpu {
namespace {

constexpr int kVectorsInGroup = kQuantizedGroup / kLanes<float>;
constexpr int64_t kBytesAhead = 512;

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

/// The codes and the scales of one row.
struct QuantizedRow {
  QuantizedRow() = default;
  QuantizedRow(const QuantizedRows& rows, int64_t row)
      : codes(input<uint8_t>(rows.codes) + row * rows.codes.strides()[0]),
        scales(input<uint16_t>(rows.scales) + row * rows.scales.shape()[1]),
        first(rows.first) {}

  float scale_at(int64_t column) const {
    return std::bit_cast<float>(
        uint32_t{scales[static_cast<uint64_t>(first + column) / kQuantizedGroup]} << 16U);
  }
  float weight(int64_t column) const {
    return static_cast<float>(codes[column] - kZeroCode) * scale_at(column);
  }
  /// A code and a scale have 8 bits each, so this rounds nothing.
  [[gnu::always_inline]] Floats weights(int64_t column, float scale) const {
    return load_codes(codes + column) * scale - scale * kZeroCode;
  }

  const uint8_t* codes = nullptr;
  const uint16_t* scales = nullptr;
  int64_t first = 0;
};

/// Calls `with_group(column)` at the start of each whole group, and `with_one(column)` for the
/// columns before and after them.
template <class WithGroup, class WithOne>
[[gnu::always_inline]] inline void for_each_column(const QuantizedRows& rows,
                                                   const WithGroup& with_group,
                                                   const WithOne& with_one) {
  const int64_t width = rows.codes.shape()[1];
  int64_t column = 0;
  for (const int64_t end = std::min(width, -rows.first & (kQuantizedGroup - 1)); column < end;
       ++column)
    with_one(column);
  for (; column + kQuantizedGroup <= width; column += kQuantizedGroup) with_group(column);
  for (; column < width; ++column) with_one(column);
}

/// Adds the products of `kRows` rows of `x` and `kStreams` rows of weights, `gap` apart, to `out`.
/// Several streams keep the multipliers busy, and the prefetcher ahead of short rows.
template <int kRows, int kStreams>
[[gnu::flatten]] void add_products(const float* x, const QuantizedRows& rows, int64_t row,
                                   int64_t gap, float* out) {
  const int64_t width = rows.codes.shape()[1];
  QuantizedRow streams[kStreams];
  for (int s = 0; s < kStreams; ++s) streams[s] = {rows, row + s * gap};
  Floats sums[kRows][kStreams] = {};
  float edges[kRows][kStreams] = {};
  const auto with_group = [&](int64_t column) {
#pragma GCC unroll 8
    for (int s = 0; s < kStreams; ++s) {
      const float scale = streams[s].scale_at(column);
      __builtin_prefetch(streams[s].codes + column + kBytesAhead);
#pragma GCC unroll 8
      for (int v = 0; v < kVectorsInGroup; ++v) {
        const int64_t at = column + v * kLanes<float>;
        const Floats weights = streams[s].weights(at, scale);
#pragma GCC unroll 8
        for (int r = 0; r < kRows; ++r) sums[r][s] += weights * load(x + r * width + at);
      }
    }
  };
  for_each_column(rows, with_group, [&](int64_t column) {
    for (int s = 0; s < kStreams; ++s) {
      for (int r = 0; r < kRows; ++r)
        edges[r][s] += streams[s].weight(column) * x[r * width + column];
    }
  });
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 8
    for (int s = 0; s < kStreams; ++s)
      out[r * rows.codes.shape()[0] + s * gap] += sum_of_lanes<float>(sums[r][s]) + edges[r][s];
  }
}

}  // namespace

void CpuKernels::quantized_product(const Tensor& x, const QuantizedRows& rows,
                                   const Tensor& out) const {
  constexpr int kTogether = 4;
  const int64_t m = x.size(0);
  const int64_t k = x.size(1);
  const int64_t n = out.size(1);
  parallel_for(n, m * k, [&](int64_t begin, int64_t end) {
    const auto rows_of_x = [&](int64_t i) { return input<float>(x) + i * k; };
    const auto sums = [&](int64_t i, int64_t row) { return output<float>(out) + i * n + row; };
    const int64_t together = m - m % kTogether;
    const int64_t gap = (end - begin) / kTogether;
    for (int64_t row = begin; row < begin + gap; ++row) {
      for (int64_t i = together; i < m; ++i)
        add_products<1, kTogether>(rows_of_x(i), rows, row, gap, sums(i, row));
    }
    for (int64_t row = begin; row < end; ++row) {
      for (int64_t i = 0; i < together; i += kTogether)
        add_products<kTogether, 1>(rows_of_x(i), rows, row, 0, sums(i, row));
      for (int64_t i = together; i < m && row >= begin + kTogether * gap; ++i)
        add_products<1, 1>(rows_of_x(i), rows, row, 0, sums(i, row));
    }
  });
}

void CpuKernels::dequantize(const QuantizedRows& rows, const Tensor& out) const {
  const int64_t width = out.size(1);
  parallel_for(out.size(0), width, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      float* to = output<float>(out) + row * width;
      const QuantizedRow own(rows, row);
      const auto with_group = [&](int64_t column) {
        for (int64_t at = column; at < column + kQuantizedGroup; at += kLanes<float>)
          store<float>(own.weights(at, own.scale_at(column)), to + at);
      };
      for_each_column(rows, with_group, [&](int64_t column) { to[column] = own.weight(column); });
    }
  });
}

}  // namespace tessera::detail::cpu
