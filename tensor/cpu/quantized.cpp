// Decoding is bound by reading the weights, so each code is read once, and widened in a register.

#include <bit>
#include <cmath>
#include <vector>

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

/// The codes and the scales of one row.
struct QuantizedRow {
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

/// Adds the products of `kRows` rows of `x` and one row of weights to `out`.
template <int kRows>
[[gnu::flatten]] void add_products(const float* x, const QuantizedRows& rows, int64_t row,
                                   float* out) {
  const int64_t width = rows.codes.shape()[1];
  const QuantizedRow own(rows, row);
  Floats sums[kRows] = {};
  float edges[kRows] = {};
  const auto with_group = [&](int64_t column) {
    const float scale = own.scale_at(column);
    prefetch_stream(own.codes + column);
#pragma GCC unroll 8
    for (int64_t at = column; at < column + kQuantizedGroup; at += kLanes<float>) {
      const Floats weights = own.weights(at, scale);
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) sums[r] += weights * load(x + r * width + at);
    }
  };
  for_each_column(rows, with_group, [&](int64_t column) {
    for (int r = 0; r < kRows; ++r) edges[r] += own.weight(column) * x[r * width + column];
  });
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r)
    out[r * rows.codes.shape()[0]] += sum_of_lanes<float>(sums[r]) + edges[r];
}

/// Multiplies one row of `x` with many of weights, where widening those would be most of the work.
/// So the codes are multiplied as they are, and each group is corrected once: the sum of
/// x * (code - kZeroCode) * scale is (the sum of x * code, less kZeroCode * the sum of x) * scale.
class SingleRow {
 public:
  static constexpr int kStreams = 4;

  /// The two sums must not overflow, or they would cancel to NaN where the product is a number.
  static bool takes(const float* x, int64_t count) {
    int too_large = 0;
    for (int64_t i = 0; i < count; ++i) too_large |= static_cast<int>(std::abs(x[i]) > 1e30F);
    return too_large == 0;
  }

  SingleRow(const float* x, const QuantizedRows& rows)
      : x_(x),
        first_row_(rows, 0),
        codes_apart_(rows.codes.strides()[0]),
        scales_apart_(rows.scales.shape()[1]) {
    const auto with_group = [&](int64_t column) {
      if (corrections_.empty()) first_column_ = column;
      Floats sum = {};
      for (int v = 0; v < kVectorsInGroup; ++v) sum += load(x + column + v * kLanes<float>);
      corrections_.push_back(sum * -kZeroCode);
    };
    corrections_.reserve(rows.codes.shape()[1] / kQuantizedGroup);
    for_each_column(rows, with_group, [&](int64_t column) { edges_.push_back(column); });
  }

  /// For `kStreams` rows of weights that are `gap` apart. Several streams keep the multipliers
  /// busy, and the prefetcher ahead of short rows.
  [[gnu::flatten]] void add_products(int64_t row, int64_t gap, float* out) const {
    const QuantizedRow own = row_at(row);
    const uint8_t* codes = own.codes + first_column_;
    const uint16_t* scales = own.scales + (own.first + first_column_) / kQuantizedGroup;
    const float* x = x_ + first_column_;
    Floats sums[kStreams] = {};
    for (const Floats& correction : corrections_) {
#pragma GCC unroll 8
      for (int s = 0; s < kStreams; ++s) {
        const uint8_t* group = codes + s * gap * codes_apart_;
        prefetch_stream(group);
        Floats sum = correction;
#pragma GCC unroll 8
        for (int at = 0; at < kQuantizedGroup; at += kLanes<float>)
          sum += load_codes(group + at) * load(x + at);
        sums[s] += sum * broadcast_scale(scales[s * gap * scales_apart_]);
      }
      codes += kQuantizedGroup;
      x += kQuantizedGroup;
      ++scales;
    }
#pragma GCC unroll 8
    for (int s = 0; s < kStreams; ++s) out[s * gap] += sum_of_lanes<float>(sums[s]);
    for (const int64_t column : edges_) {
      for (int s = 0; s < kStreams; ++s)
        out[s * gap] += row_at(row + s * gap).weight(column) * x_[column];
    }
  }

 private:
  static Floats broadcast_scale(uint16_t bits) {
    return Floats(Vector<uint32_t>(Vector<uint16_t>{} + bits) << 16U);
  }

  QuantizedRow row_at(int64_t row) const {
    QuantizedRow moved = first_row_;
    moved.codes += row * codes_apart_;
    moved.scales += row * scales_apart_;
    return moved;
  }

  const float* x_;
  QuantizedRow first_row_;
  int64_t codes_apart_;
  int64_t scales_apart_;
  /// That of the first whole group.
  int64_t first_column_ = 0;
  std::vector<Floats> corrections_;
  /// The columns outside whole groups.
  std::vector<int64_t> edges_;
};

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
    for (int64_t row = begin; row < end && together > 0; ++row) {
      for (int64_t i = 0; i < together; i += kTogether)
        add_products<kTogether>(rows_of_x(i), rows, row, sums(i, row));
    }
    std::vector<SingleRow> others;
    for (int64_t i = together; i < m; ++i) others.emplace_back(rows_of_x(i), rows);
    const int64_t gap = SingleRow::takes(rows_of_x(together), (m - together) * k)
                            ? (end - begin) / SingleRow::kStreams
                            : 0;
    for (int64_t row = begin; row < begin + gap; ++row) {
      for (int64_t i = together; i < m; ++i)
        others[i - together].add_products(row, gap, sums(i, row));
    }
    for (int64_t row = begin + SingleRow::kStreams * gap; row < end; ++row) {
      for (int64_t i = together; i < m; ++i) add_products<1>(rows_of_x(i), rows, row, sums(i, row));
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
