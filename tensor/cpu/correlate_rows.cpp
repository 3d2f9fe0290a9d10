// Convolutions whose vectors run along the last dim. They read and write their operands as they
// lie, which for long rows and few channels saves more than oneDNN gains by its own layouts.

#include <algorithm>
#include <numeric>
#include <vector>

#include "tessera/tensor/cpu/correlate.h"
#include "tessera/tensor/cpu/parallel.h"
#include "tessera/tensor/cpu/vector.h"
#include "tessera/tensor/detail/kernels.h"

namespace tessera::detail::cpu {
namespace {

/// The sums of either kernel fill three quarters of the registers.
constexpr int kSums = kVectorBytes == 64 ? 24 : 12;
/// Of y: so many channels and vectors. Of the weights' gradient: so many channels and terms.
constexpr int kChannelsOfY = kSums / 3;
constexpr int kVectorsOfY = 3;
constexpr int kChannelsOfW = kVectorBytes == 64 ? 4 : 3;
constexpr int kTermsOfW = kSums / kChannelsOfW;
constexpr int64_t kColumnsOfY = int64_t{kVectorsOfY} * kLanes<float>;

/// Without this, GCC loads a vector again for each of its products, which halves the speed.
[[gnu::always_inline]] inline Floats in_register(Floats x) {
#ifdef __x86_64__
  asm("" : "+v"(x));
#endif
  return x;
}

/// For each index of `shape` in row-major order, its product with `strides`.
std::vector<int64_t> offsets_of(const Shape& shape, const Shape& strides) {
  std::vector<int64_t> offsets;
  Coordinate at = Shape::filled(shape.size(), 0);
  do {
    offsets.push_back(std::inner_product(at.begin(), at.end(), strides.begin(), int64_t{0}));
  } while (advance(at, shape));
  return offsets;
}

/// Where things lie within a group. A *term* is one input channel at one tap of the kernel, so
/// y[o, y_rows[r] + i] is the sum over t of w[o, t] * x[x_rows[r] + terms[t] + i].
struct RowOffsets {
  RowOffsets(const local::Correlation& how, const Tensor& x, const Tensor& w, const Tensor& y)
      : channels(y.size(2)), channel_stride(y.strides()[2]), columns(y.shape().back()) {
    Shape rows = {y.size(0)};
    Shape rows_in_x = {x.strides()[0]};
    Shape rows_in_y = {y.strides()[0]};
    Shape terms_in_x = {x.strides()[2]};
    for (int dim = 3; dim < y.ndim(); ++dim) {
      terms_in_x.push_back(x.strides()[dim] * how.dilation[dim - 3]);
      if (dim + 1 == y.ndim()) break;
      rows.push_back(y.size(dim));
      rows_in_x.push_back(x.strides()[dim] * how.stride[dim - 3]);
      rows_in_y.push_back(y.strides()[dim]);
    }
    x_rows = offsets_of(rows, rows_in_x);
    y_rows = offsets_of(rows, rows_in_y);
    terms = offsets_of(w.shape().slice(2, w.ndim()), terms_in_x);
  }

  int64_t channels;
  int64_t channel_stride;
  int64_t columns;
  std::vector<int64_t> x_rows;
  std::vector<int64_t> y_rows;
  std::vector<int64_t> terms;
};

/// `weights` has those of `kChannelsOfY` channels for each term, of which `channels` are real.
[[gnu::flatten]] void correlate_block(const RowOffsets& at, const float* x, const float* weights,
                                      int64_t channels, float* y) {
  // The channels are more streams than the processor follows by itself.
  for (int64_t o = 0; o < std::min<int64_t>(channels, kChannelsOfY); ++o) {
    for (int64_t i = 0; i < kColumnsOfY; i += kLineBytes / sizeof(float))
      __builtin_prefetch(y + o * at.channel_stride + kColumnsOfY - 1 - i, 1);
  }
  Floats sums[kChannelsOfY][kVectorsOfY] = {};
  for (const int64_t term : at.terms) {
#pragma GCC unroll 8
    for (int o = 0; o < kChannelsOfY; ++o) {
#pragma GCC unroll 8
      for (int v = 0; v < kVectorsOfY; ++v)
        sums[o][v] += weights[o] * load(x + term + v * kLanes<float>);
    }
    weights += kChannelsOfY;
  }
#pragma GCC unroll 8
  for (int o = 0; o < kChannelsOfY; ++o) {
    if (o >= channels) break;
#pragma GCC unroll 8
    for (int v = 0; v < kVectorsOfY; ++v)
      store(sums[o][v], y + o * at.channel_stride + v * kLanes<float>);
  }
}

void correlate_group(const RowOffsets& at, const float* x, const float* w, float* y) {
  const int64_t terms = std::ssize(at.terms);
  std::vector<float> weights(round_up(at.channels, kChannelsOfY) * terms);
  for (int64_t o = 0; o < at.channels; ++o) {
    for (int64_t t = 0; t < terms; ++t)
      weights[(o / kChannelsOfY * terms + t) * kChannelsOfY + o % kChannelsOfY] = w[o * terms + t];
  }
  const auto all_channels = [&](int64_t row, int64_t column) {
    for (int64_t o = 0; o < at.channels; o += kChannelsOfY) {
      correlate_block(at, x + at.x_rows[row] + column, &weights[o * terms], at.channels - o,
                      y + at.y_rows[row] + o * at.channel_stride + column);
    }
  };
  const int64_t blocks = at.columns / kColumnsOfY;
  parallel_for(std::ssize(at.y_rows) * blocks, std::ssize(weights),
               [&](int64_t begin, int64_t end) {
                 for (int64_t i = begin; i < end; ++i) {
                   all_channels(i / blocks, i % blocks * kColumnsOfY);
                   // The rest of a row is a block that overlaps this one, so the same thread writes
                   // both.
                   if (i % blocks == blocks - 1 && at.columns % kColumnsOfY != 0)
                     all_channels(i / blocks, at.columns - kColumnsOfY);
                 }
               });
}

/// Adds to the block of `total` that starts at this channel and term.
[[gnu::flatten]] void add_gradient_block(const RowOffsets& at, const float* x, const float* grad,
                                         int64_t channel, int64_t term, float* total) {
  const int64_t terms = std::ssize(at.terms);
  Floats sums[kChannelsOfW][kTermsOfW] = {};
  for (size_t row = 0; row < at.y_rows.size(); ++row) {
    // Past the last channel or term, that one is read again.
    const float* grads[kChannelsOfW];
    const float* windows[kTermsOfW];
    for (int o = 0; o < kChannelsOfW; ++o)
      grads[o] = grad + at.y_rows[row] + std::min(channel + o, at.channels - 1) * at.channel_stride;
    for (int t = 0; t < kTermsOfW; ++t)
      windows[t] = x + at.x_rows[row] + at.terms[std::min(term + t, terms - 1)];
    in_vectors<float>(at.columns, [&](int64_t i, int64_t count) {
      Floats factors[kChannelsOfW];
#pragma GCC unroll 8
      for (int o = 0; o < kChannelsOfW; ++o) factors[o] = in_register(load(grads[o] + i, count));
#pragma GCC unroll 8
      for (int t = 0; t < kTermsOfW; ++t) {
        const Floats window = in_register(load(windows[t] + i, count));
#pragma GCC unroll 8
        for (int o = 0; o < kChannelsOfW; ++o) sums[o][t] += factors[o] * window;
      }
    });
  }
#pragma GCC unroll 8
  for (int o = 0; o < kChannelsOfW; ++o) {
#pragma GCC unroll 8
    for (int t = 0; t < kTermsOfW; ++t) {
      if (channel + o < at.channels && term + t < terms)
        total[(channel + o) * terms + term + t] += sum_of_lanes<float>(sums[o][t]);
    }
  }
}

}  // namespace

bool suits_row_kernels(const local::Correlation& how, const Tensor& x, const Tensor& w,
                       const Tensor& y) {
  // With more pairs of channels, oneDNN's copies count for less than its blocking.
  constexpr int64_t kMostPairs = int64_t{64} * 64;
  return how.stride.back() == 1 && x.strides().back() == 1 && y.strides().back() == 1 &&
         y.shape().back() >= 4 * kColumnsOfY && w.size(1) * w.size(2) <= kMostPairs;
}

void correlate_along_rows(const local::Correlation& how, const Tensor& x, const Tensor& w,
                          const Tensor& y) {
  const RowOffsets at(how, x, w, y);
  for (int64_t g = 0; g < w.size(0); ++g) {
    correlate_group(at, input<float>(x) + g * x.strides()[1], input<float>(w) + g * w.strides()[0],
                    output<float>(y) + g * y.strides()[1]);
  }
}

void add_weight_gradient_along_rows(const local::Correlation& how, const Tensor& x,
                                    const Tensor& grad_y, const Tensor& total) {
  const RowOffsets at(how, x, total, grad_y);
  const int64_t across = ceil_div(std::ssize(at.terms), kTermsOfW);
  const int64_t in_group = ceil_div(at.channels, kChannelsOfW) * across;
  parallel_for(total.size(0) * in_group, std::ssize(at.y_rows) * at.columns,
               [&](int64_t begin, int64_t end) {
                 for (int64_t i = begin; i < end; ++i) {
                   const int64_t g = i / in_group;
                   add_gradient_block(at, input<float>(x) + g * x.strides()[1],
                                      input<float>(grad_y) + g * grad_y.strides()[1],
                                      i % in_group / across * kChannelsOfW, i % across * kTermsOfW,
                                      output<float>(total) + g * total.strides()[0]);
                 }
               });
}

}  // namespace tessera::detail::cpu
