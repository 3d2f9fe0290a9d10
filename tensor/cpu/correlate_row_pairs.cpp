// Winograd's F(2, 3) across rows: a kernel of three rows makes two rows of y with four products in
// place of six. From the rows x0 to x3 and w0 to w2, where * correlates along the other dims:
//
//   m0 = (x0 - x2) * w0                       y0 = m0 + m1 + m2
//   m1 = (x1 + x2) * (w0 + w1 + w2) / 2       y1 = m1 - m2 - m3
//   m2 = (x2 - x1) * (w0 - w1 + w2) / 2
//   m3 = (x1 - x3) * w2
//
// Unlike with larger Winograd tiles, no element outside its window affects a result, even by
// rounding. An infinite one would cancel to NaN, though.

#include <array>
#include <atomic>

#include "tessera/tensor/cpu/correlate.h"
#include "tessera/tensor/cpu/parallel.h"
#include "tessera/tensor/cpu/row_blocks.h"
#include "tessera/tensor/detail/kernels.h"

namespace tessera::detail::cpu {
namespace {

constexpr int kProducts = 4;

/// The four factors that one group's weights give, as [4, out channels, lines, taps]. A *line* is
/// a row of one input channel, and in three dims at one depth.
Tensor weight_factors(const float* w, int64_t channels, int64_t lines, int64_t taps) {
  Tensor factors = Tensor::empty({kProducts, channels, lines, taps});
  float* to = output<float>(factors);
  const int64_t apart = channels * lines * taps;
  for (int64_t line = 0; line < channels * lines; ++line, w += 2 * taps) {
    for (int64_t tap = 0; tap < taps; ++tap, ++w, ++to) {
      const float outer = w[0] + w[2 * taps];
      to[0] = w[0];
      to[apart] = (outer + w[taps]) / 2;
      to[2 * apart] = (outer - w[taps]) / 2;
      to[3 * apart] = w[2 * taps];
    }
  }
  return factors;
}

/// One group's work on blocks of two rows. The factors and products stay in the first-level cache.
class RowPairs {
 public:
  RowPairs(const local::Correlation& how, const Tensor& x, const Tensor& w, const Tensor& y,
           int64_t group)
      : at_(offsets_of_pairs(how, x, w, y)),
        x_(input<float>(x) + group * x.strides()[1]),
        y_(output<float>(y) + group * y.strides()[1]),
        x_row_(x.strides()[-2]),
        y_row_(y.strides()[-2]),
        lines_(std::ssize(at_.terms)),
        read_(kColumnsOfY + (w.size(-1) - 1) * how.dilation.back()),
        width_(round_up(read_, kLanes<float>)),
        in_product_(lines_, width_, w.size(-1), how.dilation.back(), at_.channels) {
    const Tensor factors =
        weight_factors(input<float>(w) + group * w.strides()[0], at_.channels, lines_, w.size(-1));
    for (int j = 0; j < kProducts; ++j)
      weights_[j] =
          weights_in_blocks(in_product_, input<float>(factors) + j * factors.strides()[0]);
  }

  /// False if a result is not finite.
  bool run() const {
    std::atomic<bool> is_finite = true;
    parallel_for(
        at_.blocks(), kProducts * std::ssize(weights_[0]), [&](int64_t begin, int64_t end) {
          std::vector<Floats> factors(kProducts * lines_ * width_ / kLanes<float>);
          Floats zeros = {};
          at_.for_each_block(begin, end, [&](int64_t pair, int64_t column) {
            zeros +=
                make_block(x_ + at_.x_rows[pair] + column, reinterpret_cast<float*>(factors.data()),
                           y_ + at_.y_rows[pair] + column);
          });
          if (sum_of_lanes<float>(zeros) != 0) is_finite = false;
        });
    return is_finite;
  }

 private:
  /// Its rows are the first of each pair, and its terms are the lines.
  static RowOffsets offsets_of_pairs(local::Correlation how, const Tensor& x, const Tensor& w,
                                     const Tensor& y) {
    how.stride[-2] = 2;
    return {how, x, w.narrow(-2, 0, 1).narrow(-1, 0, 1), y.narrow(-2, 0, y.size(-2) / 2, 2)};
  }

  void make_factors(const float* x, float* factors) const {
    const int64_t apart = lines_ * width_;
    for (const int64_t line : at_.terms) {
      in_vectors<float>(read_, [&](int64_t i, int64_t count) {
        const auto row = [&](int r) { return load(x + line + r * x_row_ + i, count); };
        const Floats x1 = row(1);
        const Floats x2 = row(2);
        store(row(0) - x2, factors + i);
        store(x1 + x2, factors + apart + i);
        store(x2 - x1, factors + 2 * apart + i);
        store(x1 - row(3), factors + 3 * apart + i);
      });
      factors += width_;
    }
  }

  /// Makes all channels. It gives the sum of zero times each result, which is zero or NaN.
  [[gnu::flatten]] Floats make_block(const float* x, float* factors, float* y) const {
    make_factors(x, factors);
    Floats zeros[2] = {};
    for (int64_t first = 0; first < at_.channels; first += kChannelsOfY) {
      const int64_t channels = std::min<int64_t>(at_.channels - first, kChannelsOfY);
      float* block = y + first * at_.channel_stride;
      alignas(kLineBytes) float products[kProducts][kChannelsOfY * kColumnsOfY];
      for (int j = 0; j < kProducts; ++j) {
        if (j < 2) at_.prefetch_block(block + j * y_row_, channels);
        correlate_block(in_product_, factors + j * lines_ * width_,
                        &weights_[j][first * in_product_.terms.size()], channels, products[j]);
      }
      for (int64_t o = 0; o < channels; ++o, block += at_.channel_stride) {
        for (int64_t i = 0; i < kColumnsOfY; i += kLanes<float>) {
          const auto m = [&](int j) { return load(products[j] + o * kColumnsOfY + i); };
          const Floats rows[2] = {m(0) + m(1) + m(2), m(1) - m(2) - m(3)};
          for (int r = 0; r < 2; ++r) {
            store(rows[r], block + r * y_row_ + i);
            zeros[r] += rows[r] * 0.0F;
          }
        }
      }
    }
    return zeros[0] + zeros[1];
  }

  RowOffsets at_;
  const float* x_;
  float* y_;
  int64_t x_row_;
  int64_t y_row_;
  int64_t lines_;
  /// The columns of x that a block reads, and those of a line of its factors.
  int64_t read_;
  int64_t width_;
  RowOffsets in_product_;
  std::array<std::vector<float>, kProducts> weights_;
};

}  // namespace

bool suits_row_pairs(const local::Correlation& how, const Tensor& w, const Tensor& y) {
  // With fewer channels, the sums before and after cost more than the products that they spare.
  constexpr int64_t kLeastChannels = 16;
  return how.stride.size() > 1 && how.stride[-2] == 1 && how.dilation[-2] == 1 && w.size(-2) == 3 &&
         y.size(-2) > 1 && std::min(w.size(1), w.size(2)) >= kLeastChannels && w.size(-1) > 1 &&
         (w.size(-1) - 1) * how.dilation.back() <= kColumnsOfY;
}

bool correlate_row_pairs(const local::Correlation& how, const Tensor& x, const Tensor& w,
                         const Tensor& y) {
  for (int64_t group = 0; group < w.size(0); ++group) {
    if (!RowPairs(how, x, w, y, group).run()) return false;
  }
  return true;
}

}  // namespace tessera::detail::cpu
