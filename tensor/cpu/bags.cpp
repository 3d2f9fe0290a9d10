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
        row_bytes_(width_ * item_size(bags.table.dtype())),
        bytes_(bags.table.bytes()) {}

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
  /// Rows lie at random in a table that no cache holds, so each is asked for this many rows early.
  /// They are looked for among so many picks after a block.
  static constexpr int64_t kRowsAhead = 8;
  static constexpr int64_t kPicksAhead = 28;
  /// The columns whose sums stay in registers.
  static constexpr int kBlockBytes = 256;
  static constexpr int kVectors = kBlockBytes / kVectorBytes;
  static constexpr int64_t kColumns = int64_t{kVectors} * kLanes<T>;

  Run picks_of(int64_t bag) const {
    return {std::clamp<int64_t>(input<int64_t>(bags_.starts)[bag], 0, picks_),
            std::clamp<int64_t>(input<int64_t>(bags_.ends)[bag], 0, picks_)};
  }

  const T* row_of(int64_t pick) { return table_.read(positions_[pick] * width_); }

  T weight_of(int64_t pick) const {
    return bags_.weights.defined() ? input<T>(bags_.weights)[pick] : T(1);
  }

  /// Appends to `held_` the picks whose rows this rank has, and returns the new count. That cannot
  /// be predicted for a table that is cut by rows, so there is no branch.
  int64_t list_held(int64_t begin, int64_t end, int64_t count) {
    for (int64_t pick = begin; pick < end; ++pick) {
      held_[count] = pick;
      count += positions_[pick] >= 0 ? 1 : 0;
    }
    return count;
  }

  void sum_block(int64_t begin, int64_t end, T* out) {
    const int64_t count = list_held(begin, end, 0);
    const int64_t last = list_held(end, std::min(end + kPicksAhead, picks_), count) - 1;
    const auto row_at = [&](int64_t i) { return bytes_ + positions_[held_[i]] * row_bytes_; };
    // GCC drops a call that only prefetches, unless it is inlined first.
    const auto prefetch = [&](int64_t i, int64_t offset) __attribute__((always_inline)) {
      const std::byte* later = row_at(std::min(i + kRowsAhead, last)) + offset;
      for (int64_t at = 0; at < kBlockBytes; at += kLineBytes) __builtin_prefetch(later + at, 0, 1);
    };
    const int64_t width = width_;
    int64_t done = 0;
    for (; bags_.table.dtype() == dtype_of<T>() && done + kColumns <= width; done += kColumns) {
      std::array<Vector<T>, kVectors> sums = {};
      for (int64_t i = 0; i < count; ++i) {
        prefetch(i, done * sizeof(T));
        const T* row = reinterpret_cast<const T*>(row_at(i)) + done;
        const Vector<T> weight = broadcast(weight_of(held_[i]));
#pragma GCC unroll 16
        for (int v = 0; v < kVectors; ++v) sums[v] += weight * load(row + v * kLanes<T>);
      }
      std::memcpy(out + done, sums.data(), sizeof sums);
    }
    std::fill(out + done, out + width, T(0));
    for (int64_t i = 0; i < count && done < width; ++i) {
      prefetch(i, done * sizeof(T));
      const T* row = row_of(held_[i]);
      const T weight = weight_of(held_[i]);
#pragma omp simd
      for (int64_t column = done; column < width; ++column) out[column] += weight * row[column];
    }
  }

  const Bags& bags_;
  WideRows<T> table_;
  const int64_t* positions_;
  int64_t picks_;
  int64_t width_;
  int64_t row_bytes_;
  const std::byte* bytes_;
  std::array<int64_t, kDirectTerms + kPicksAhead> held_ = {};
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
