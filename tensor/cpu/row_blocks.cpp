#include "tessera/tensor/cpu/row_blocks.h"

#include <numeric>

namespace tessera::detail::cpu {
namespace {

/// For each index of `shape` in row-major order, its product with `strides`.
std::vector<int64_t> offsets_of(const Shape& shape, const Shape& strides) {
  std::vector<int64_t> offsets;
  Coordinate at = Shape::filled(shape.size(), 0);
  do {
    offsets.push_back(std::inner_product(at.begin(), at.end(), strides.begin(), int64_t{0}));
  } while (advance(at, shape));
  return offsets;
}

}  // namespace

RowOffsets::RowOffsets(const local::Correlation& how, const Tensor& x, const Tensor& w,
                       const Tensor& y)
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

RowOffsets::RowOffsets(int64_t lines, int64_t width, int64_t taps, int64_t dilation,
                       int64_t channels)
    : channels(channels),
      channel_stride(kColumnsOfY),
      columns(kColumnsOfY),
      x_rows{0},
      y_rows{0},
      terms(offsets_of({lines, taps}, {width, dilation})) {}

std::vector<float> weights_in_blocks(const RowOffsets& at, const float* w) {
  const int64_t terms = std::ssize(at.terms);
  std::vector<float> weights(round_up(at.channels, kChannelsOfY) * terms);
  for (int64_t o = 0; o < at.channels; ++o) {
    for (int64_t t = 0; t < terms; ++t)
      weights[(o / kChannelsOfY * terms + t) * kChannelsOfY + o % kChannelsOfY] = w[o * terms + t];
  }
  return weights;
}

// Inlined into a caller that has vectors of its own, it would run out of registers.
[[gnu::flatten, gnu::noinline]] void correlate_block(const RowOffsets& at, const float* x,
                                                     const float* weights, int64_t channels,
                                                     float* y) {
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

}  // namespace tessera::detail::cpu
