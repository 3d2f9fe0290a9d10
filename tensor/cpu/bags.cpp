#include <array>

#include "tessera/tensor/cpu/cpu_kernels.h"
#include "tessera/tensor/cpu/parallel.h"
#include "tessera/tensor/cpu/vector.h"
#include "tessera/tensor/cpu/wide_rows.h"
#include "tessera/tensor/detail/scatter_sums.h"

namespace tessera::detail::cpu {
namespace {

/// One thread's view of the bags.
template <class T>
class BagReader {
 public:
  explicit BagReader(const Bags& bags)
      : bags_(bags),
        table_(bags.table),
        positions_(input<int64_t>(bags.positions)),
        picks_(bags.positions.numel()),
        width_(bags.table.size(1)),
        row_bytes_(width_ * item_size(bags.table.dtype())) {}

  void sum(int64_t bag, T* out) {
    const auto [begin, end] = picks_of(bag);
    sum_block(begin, std::min(end, begin + kDirectTerms), out);
    if (end - begin <= kDirectTerms) return;
    std::vector<double> total(out, out + width_);
    for (int64_t first = begin + kDirectTerms; first < end; first += kDirectTerms) {
      sum_block(first, std::min(end, first + kDirectTerms), out);
      for (int64_t i = 0; i < width_; ++i) total[i] += out[i];
    }
    std::ranges::copy(total, out);
  }

  void max(int64_t bag, T* out) {
    std::fill_n(out, width_, -std::numeric_limits<T>::infinity());
    const auto [begin, end] = picks_of(bag);
    for (int64_t pick = begin; pick < end; ++pick) {
      if (positions_[pick] < 0) continue;
      const T* row = row_of(pick);
      for (int64_t i = 0; i < width_; ++i) out[i] = apply<MapOp::maximum, T>(out[i], row[i], 0);
    }
  }

  void place_of_max(int64_t bag, int64_t* out) {
    std::fill_n(out, width_, INT64_MAX);
    const T* maxima = input<T>(bags_.maxima) + bag * width_;
    const auto [begin, end] = picks_of(bag);
    for (int64_t pick = end - 1; pick >= begin; --pick) {
      if (positions_[pick] < 0) continue;
      const T* row = row_of(pick);
      for (int64_t i = 0; i < width_; ++i) {
        if (row[i] == maxima[i] || is_nan(row[i])) out[i] = pick - begin;
      }
    }
  }

 private:
  /// Rows lie at random in a table that no cache holds, so they are asked for this many picks
  /// early. The processor fetches the rest of a long row by itself.
  static constexpr int64_t kPicksAhead = 32;
  static constexpr int64_t kMostBytesAhead = 512;

  Run picks_of(int64_t bag) const {
    return {std::clamp<int64_t>(input<int64_t>(bags_.starts)[bag], 0, picks_),
            std::clamp<int64_t>(input<int64_t>(bags_.ends)[bag], 0, picks_)};
  }

  const T* row_of(int64_t pick) { return table_.read(positions_[pick] * width_); }

  void sum_block(int64_t begin, int64_t end, T* out) {
    // With the table cut by rows, whether a rank has a row cannot be predicted. So those that it
    // has are listed first, without a branch.
    std::array<int64_t, kDirectTerms> held;
    int64_t count = 0;
    for (int64_t pick = begin; pick < end; ++pick) {
      held[count] = pick;
      count += positions_[pick] >= 0 ? 1 : 0;
      const int64_t later = positions_[std::min(pick + kPicksAhead, picks_ - 1)];
      const std::byte* row = bags_.table.bytes() + std::max<int64_t>(later, 0) * row_bytes_;
      for (int64_t at = 0; at < std::min(row_bytes_, kMostBytesAhead); at += kLineBytes) {
        __builtin_prefetch(row + at);
      }
    }
    const int64_t width = width_;
    std::fill_n(out, width, T(0));
    for (const int64_t pick : std::span(held.data(), count)) {
      const T* row = row_of(pick);
      const T weight = bags_.weights.defined() ? input<T>(bags_.weights)[pick] : T(1);
#pragma omp simd
      for (int64_t i = 0; i < width; ++i) out[i] += weight * row[i];
    }
  }

  const Bags& bags_;
  WideRows<T> table_;
  const int64_t* positions_;
  int64_t picks_;
  int64_t width_;
  int64_t row_bytes_;
};

}  // namespace

void CpuKernels::reduce_bags(const Bags& bags, const Tensor& out) const {
  const int64_t count = out.size(0);
  const int64_t width = out.size(1);
  with_float_type(bags.table.dtype(), [&]<class T>(T) {
    parallel_for(count, (1 + bags.positions.numel() / count) * width,
                 [&](int64_t begin, int64_t end) {
                   BagReader<T> reader(bags);
                   for (int64_t bag = begin; bag < end; ++bag) {
                     if (bags.mode == Bags::Mode::sum) {
                       reader.sum(bag, output<T>(out) + bag * width);
                     } else if (bags.mode == Bags::Mode::max) {
                       reader.max(bag, output<T>(out) + bag * width);
                     } else {
                       reader.place_of_max(bag, output<int64_t>(out) + bag * width);
                     }
                   }
                 });
  });
}

}  // namespace tessera::detail::cpu
