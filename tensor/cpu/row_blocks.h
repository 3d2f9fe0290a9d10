#pragma once

// The blocks of registers in which convolutions run along the last dim.

#include <vector>

#include "tessera/tensor/cpu/vector.h"
#include "tessera/tensor/detail/local_correlation.h"

namespace tessera::detail::cpu {

/// The sums of a block fill three quarters of the registers.
constexpr int kSumsOfBlock = kVectorBytes == 64 ? 24 : 12;
/// A block of y has so many channels and vectors.
constexpr int kChannelsOfY = kSumsOfBlock / 3;
constexpr int kVectorsOfY = 3;
constexpr int64_t kColumnsOfY = int64_t{kVectorsOfY} * kLanes<float>;

/// Where things lie within a group. A *term* is one input channel at one tap of the kernel, so
/// y[o, y_rows[r] + i] is the sum over t of w[o, t] * x[x_rows[r] + terms[t] + i].
struct RowOffsets {
  RowOffsets(const local::Correlation& how, const Tensor& x, const Tensor& w, const Tensor& y);
  /// For one block, whose x is `lines` lines that are `width` apart, and whose y is dense.
  RowOffsets(int64_t lines, int64_t width, int64_t taps, int64_t dilation, int64_t channels);

  /// Calls `body(row, column)` for the numbers [begin, end) of the `blocks()` of y.
  template <class Body>
  void for_each_block(int64_t begin, int64_t end, const Body& body) const {
    const int64_t in_row = columns / kColumnsOfY;
    for (int64_t i = begin; i < end; ++i) {
      body(i / in_row, i % in_row * kColumnsOfY);
      // The rest of a row is a block that overlaps this one, so the same thread writes both.
      if (i % in_row == in_row - 1 && columns % kColumnsOfY != 0)
        body(i / in_row, columns - kColumnsOfY);
    }
  }
  int64_t blocks() const { return std::ssize(y_rows) * (columns / kColumnsOfY); }

  /// The channels are more streams than the processor follows by itself.
  [[gnu::always_inline]] void prefetch_block(const float* y, int64_t count) const {
    for (int64_t o = 0; o < std::min<int64_t>(count, kChannelsOfY); ++o) {
      for (int64_t i = 0; i < kColumnsOfY; i += kLineBytes / sizeof(float))
        __builtin_prefetch(y + o * channel_stride + kColumnsOfY - 1 - i, 1);
    }
  }

  int64_t channels;
  int64_t channel_stride;
  int64_t columns;
  std::vector<int64_t> x_rows;
  std::vector<int64_t> y_rows;
  std::vector<int64_t> terms;
};

/// A group's weights in blocks of `kChannelsOfY` channels, which lie together for each term.
std::vector<float> weights_in_blocks(const RowOffsets& at, const float* w);

/// Makes one block of y from one of those of the weights. Only its first `channels` are real.
void correlate_block(const RowOffsets& at, const float* x, const float* weights, int64_t channels,
                     float* y);

}  // namespace tessera::detail::cpu
