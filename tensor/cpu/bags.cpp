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
  static constexpr int64_t kRowsAhead = 40;
  /// So many picks are sorted out at a time, and anew when fewer than `kPicksAhead` follow a block.
  static constexpr int64_t kListedPicks = 4 * kDirectTerms;
  static constexpr int64_t kPicksAhead = 3 * kRowsAhead;
  /// The columns whose sums stay in registers.
  static constexpr int kBlockBytes = 256;
  static constexpr int kVectors = kBlockBytes / kVectorBytes;
  static constexpr int64_t kColumns = int64_t{kVectors} * kLanes<T>;

  Run picks_of(int64_t bag) const {
    const int64_t begin = std::clamp<int64_t>(input<int64_t>(bags_.starts)[bag], 0, picks_);
    return {begin, std::clamp<int64_t>(input<int64_t>(bags_.ends)[bag], begin, picks_)};
  }

  const T* row_of(int64_t pick) { return table_.read(positions_[pick] * width_); }

  T weight_of(int64_t pick) const {
    return bags_.weights.defined() ? input<T>(bags_.weights)[pick] : T(1);
  }

  /// Lists the picks from `begin` on whose rows this rank has. That cannot be predicted for a table
  /// that is cut by rows, so there is no branch.
  void list_held(int64_t begin) {
    listed_ = {begin, std::min(begin + kListedPicks, picks_)};
    const int64_t* positions = positions_ + begin;
    const auto size = static_cast<int32_t>(listed_.size());
    int32_t count = 0;
    for (int32_t i = 0; i < size; ++i) {
      held_before_[i] = count;
      held_[count] = i;
      count += positions[i] >= 0 ? 1 : 0;
    }
    held_before_[size] = count;
  }

  void sum_block(int64_t begin, int64_t end, T* out) {
    if (begin < listed_.begin || std::min(end + kPicksAhead, picks_) > listed_.end)
      list_held(begin);
    const int64_t first = held_before_[begin - listed_.begin];
    const int64_t stop = held_before_[end - listed_.begin];
    const int64_t last = held_before_[listed_.size()] - 1;
    const auto pick_at = [&](int64_t i) { return listed_.begin + held_[i]; };
    const auto row_at = [&](int64_t i) { return bytes_ + positions_[pick_at(i)] * row_bytes_; };
    // GCC drops a call that only prefetches, unless it is inlined first.
    const auto prefetch = [&](int64_t i, int64_t offset) __attribute__((always_inline)) {
      const std::byte* later = row_at(std::min(i + kRowsAhead, last)) + offset;
      for (int64_t at = 0; at < kBlockBytes; at += kLineBytes) __builtin_prefetch(later + at);
    };
    const int64_t width = width_;
    int64_t done = 0;
    for (; bags_.table.dtype() == dtype_of<T>() && done + kColumns <= width; done += kColumns) {
      std::array<Vector<T>, kVectors> sums = {};
      for (int64_t i = first; i < stop; ++i) {
        prefetch(i, done * sizeof(T));
        const T* row = reinterpret_cast<const T*>(row_at(i)) + done;
        const Vector<T> weight = broadcast(weight_of(pick_at(i)));
#pragma GCC unroll 16
        for (int v = 0; v < kVectors; ++v) sums[v] += weight * load(row + v * kLanes<T>);
      }
      std::memcpy(out + done, sums.data(), sizeof sums);
    }
    std::fill(out + done, out + width, T(0));
    for (int64_t i = first; i < stop && done < width; ++i) {
      prefetch(i, done * sizeof(T));
      const T* row = row_of(pick_at(i));
      const T weight = weight_of(pick_at(i));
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
  Run listed_ = {};
  /// The held picks, counted from the first that is listed, and how many come before each of those.
  std::array<int32_t, kListedPicks> held_ = {};
  std::array<int32_t, kListedPicks + 1> held_before_ = {};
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
