#pragma once

// A GPU reads memory at full speed only if each thread asks for 16 bytes at a time. So a thread
// takes a *pack* of eight columns of a row. Those are neighbours, or else they
// lie apart, so that neighbouring threads still read neighbouring elements: a row of 20 has the
// packs (0, 3, ..., 18), (1, 4, ..., 19) and (2, 5, ..., 17).

#include "tessera/tensor/cuda/alignment.h"
#include "tessera/tensor/cuda/elements.cuh"
#include "tessera/tensor/cuda/teams.cuh"

namespace tessera::detail::cuda {

template <class T>
using RowPack = Pack<T, kPackWidth>;

/// The columns of one pack.
struct Columns {
  __device__ int64_t at(int i) const { return first + i * step; }

  /// Calls `body(i)` for those that exist.
  template <class Body>
  __device__ __forceinline__ void for_each(const Body& body) const {
#pragma unroll
    for (int i = 0; i < kPackWidth; ++i) {
      if (i < count) body(i);
    }
  }

  template <class T, class Term>
  __device__ __forceinline__ T sum(const Term& term) const {
    T total = 0;
    for_each([&](int i) { total += term(i); });
    return total;
  }

  /// Zero where there is no column.
  template <class T, class Stored>
  __device__ __forceinline__ RowPack<T> load(const Stored* row) const {
    RowPack<T> pack = {};
    if (are_aligned) {
      const auto stored = *reinterpret_cast<const RowPack<Stored>*>(row + first);
#pragma unroll
      for (int i = 0; i < kPackWidth; ++i) pack[i] = converted<T>(stored[i]);
    } else {
      for_each([&](int i) { pack[i] = converted<T>(row[at(i)]); });
    }
    return pack;
  }

  /// Writes `value(i)` to each.
  template <class Stored, class Value>
  __device__ __forceinline__ void store(Stored* row, const Value& value) const {
    RowPack<Stored> pack;
#pragma unroll
    for (int i = 0; i < kPackWidth; ++i) pack[i] = Stored(value(i));
    if (are_aligned) {
      // The compiler would merge a plain store with those below, and so split it up.
      constexpr int kParts = sizeof pack / 16;
      Pack<uint4, kParts> parts;
      memcpy(&parts, &pack, sizeof pack);
#pragma unroll
      for (int i = 0; i < kParts; ++i) __stwb(reinterpret_cast<uint4*>(row + first) + i, parts[i]);
    } else {
      for_each([&](int i) { row[at(i)] = pack[i]; });
    }
  }

  int64_t first;
  int64_t step;
  int count;
  /// Whether they are eight neighbours that may move together.
  bool are_aligned;
};

/// How rows of one width are cut into packs.
class RowPacks {
 public:
  RowPacks() = default;
  RowPacks(int64_t width, bool of_neighbours, bool aligned)
      : count_(ceil_div(width, kPackWidth)),
        in_short_pack_(static_cast<int>(of_neighbours ? width % kPackWidth
                                                      : width / std::max<int64_t>(count_, 1))),
        long_packs_(of_neighbours ? width / kPackWidth : width - in_short_pack_ * count_),
        of_neighbours_(of_neighbours),
        aligned_(aligned) {}

  /// For the dense rows of all those tensors. The width alone decides which columns form a pack, so
  /// that the bits of a sum do not depend on where a tensor lies.
  template <class... Tensors>
  static RowPacks of(int64_t width, const Tensors&... tensors) {
    return {width, width % kPackWidth == 0, (has_aligned_packs(tensors) && ...)};
  }

  __host__ __device__ int64_t count() const { return count_; }

  __device__ __forceinline__ Columns at(int64_t pack) const {
    const bool is_long = pack < long_packs_;
    if (of_neighbours_)
      return {pack * kPackWidth, 1, is_long ? kPackWidth : in_short_pack_, is_long && aligned_};
    return {pack, count_, in_short_pack_ + (is_long ? 1 : 0), false};
  }

  /// A team for each of `rows`, whose threads have two packs each if the row is long.
  Grid teams(int64_t rows) const { return team_each(rows, 4 * count_); }

  // The whole team must call these three.

  template <class Body>
  __device__ __forceinline__ void for_each(const Body& body) const {
    for_each_column<1>(count_, [&](int64_t pack) { body(at(pack)); });
  }

  template <class T, class Term>
  __device__ __forceinline__ T sum(const Term& term) const {
    return row_sum<T, 1>(count_, [&](int64_t pack) { return term(at(pack)); });
  }

  template <class T, class Stored>
  __device__ __forceinline__ T maximum(const Stored* row) const {
    return row_maximum<T, 1>(count_, -kInfinity<T>, [&](int64_t pack) {
      const Columns columns = at(pack);
      const RowPack<T> x = columns.load<T>(row);
      T top = -kInfinity<T>;
      columns.for_each([&](int i) { top = apply<MapOp::maximum, T>(top, x[i], 0); });
      return top;
    });
  }

 private:
  int64_t count_ = 0;
  int in_short_pack_ = 0;
  /// They come first. Of neighbours they have eight, and else one column more than a short pack.
  int64_t long_packs_ = 0;
  bool of_neighbours_ = false;
  bool aligned_ = false;
};

}  // namespace tessera::detail::cuda
