// Convolutions whose vectors run along the last dim. They read and write their operands as they
// lie, which for long rows and few channels saves more than oneDNN gains by its own layouts.

#include <algorithm>
#include <vector>

#include "tessera/tensor/cpu/correlate.h"
#include "tessera/tensor/cpu/parallel.h"
#include "tessera/tensor/cpu/row_blocks.h"
#include "tessera/tensor/detail/kernels.h"

namespace tessera::detail::cpu {
namespace {

/// A block of the weights' gradient has so many channels and terms.
constexpr int kChannelsOfW = kVectorBytes == 64 ? 4 : 3;
constexpr int kTermsOfW = kSumsOfBlock / kChannelsOfW;

/// Without this, GCC loads a vector again for each of its products, which halves the speed.
[[gnu::always_inline]] inline Floats in_register(Floats x) {
#ifdef __x86_64__
  asm("" : "+v"(x));
#endif
  return x;
}

void correlate_group(const RowOffsets& at, const float* x, const float* w, float* y) {
  const std::vector<float> weights = weights_in_blocks(at, w);
  const auto all_channels = [&](int64_t row, int64_t column) {
    for (int64_t o = 0; o < at.channels; o += kChannelsOfY) {
      float* block = y + at.y_rows[row] + o * at.channel_stride + column;
      at.prefetch_block(block, at.channels - o);
      correlate_block(at, x + at.x_rows[row] + column, &weights[o * at.terms.size()],
                      at.channels - o, block);
    }
  };
  parallel_for(at.blocks(), std::ssize(weights),
               [&](int64_t begin, int64_t end) { at.for_each_block(begin, end, all_channels); });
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
