#include <boost/sort/pdqsort/pdqsort.hpp>

#include "tessera/tensor/cpu/cpu_kernels.h"
#include "tessera/tensor/cpu/parallel.h"
#include "tessera/tensor/detail/ordered_bits.h"

namespace tessera::detail::cpu {
namespace {

/// An element's ordered bits and then its position, so no two are equal and the sort is stable.
using SortEntry = __uint128_t;

constexpr int64_t kNearPlaces = 7;

}  // namespace

void CpuKernels::sort(const Tensor& x, bool descending, const Tensor& out) const {
  const int64_t width = x.shape()[1];
  const int64_t count = out.shape()[1];
  parallel_for(x.shape()[0], 16 * width, [&](int64_t begin, int64_t end) {
    std::vector<SortEntry> entries(width);
    for (int64_t row = begin; row < end; ++row) {
      with_compute_type(x.dtype(), [&]<class T>(T) {
        const T* values = input<T>(x) + row * width;
        for (int64_t i = 0; i < width; ++i) {
          entries[i] = SortEntry{ordered_bits(values[i], descending)} << 64U | SortEntry(i);
        }
      });
      const auto last = entries.begin() + count;
      std::nth_element(entries.begin(), last, entries.end());
      boost::sort::pdqsort_branchless(entries.begin(), last);
      std::transform(entries.begin(), last, output<int64_t>(out) + row * count,
                     [](SortEntry entry) { return static_cast<int64_t>(entry); });
    }
  });
}

void CpuKernels::search(const Tensor& sorted, const Tensor& values, SearchOrder order,
                        const Tensor& out) const {
  const int64_t width = sorted.shape()[1];
  const int64_t count = values.shape()[1];
  with_compute_type(values.dtype(), [&]<class T>(T) {
    parallel_for(out.numel(), 16, [&](int64_t begin, int64_t end) {
      int64_t place = 0;
      for (int64_t i = begin; i < end; ++i) {
        const T* row = input<T>(sorted) + i / count * width;
        const uint64_t wanted = ordered_bits(input<T>(values)[i], order.descending);
        const auto precedes = [&](T entry) {
          const uint64_t bits = ordered_bits(entry, order.descending);
          return order.after_equal ? bits <= wanted : bits < wanted;
        };
        // Values often come in order, and then most have a place near that of the one before.
        const int64_t near = std::min(width, place + kNearPlaces);
        const bool is_near =
            (place == 0 || precedes(row[place - 1])) && (near == width || !precedes(row[near]));
        place = std::partition_point(is_near ? row + place : row, row + (is_near ? near : width),
                                     precedes) -
                row;
        output<int64_t>(out)[i] = place;
      }
    });
  });
}

}  // namespace tessera::detail::cpu
