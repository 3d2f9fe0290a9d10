// A merge sort in which each element finds its own place, so that threads never wait for each
// other. Of each sorted stretch only the first k are kept, which makes top-k quick.

#include "tessera/tensor/cuda/launch.cuh"
#include "tessera/tensor/detail/ordered_bits.h"

namespace tessera::detail::cuda {
namespace {

constexpr int64_t kFirstStretch = 16;

/// Entries are ordered by key and then by position, so no two are equal and the sort is stable.
struct alignas(16) SortEntry {
  uint64_t key;
  int64_t position;

  __device__ bool precedes(const SortEntry& other) const {
    return key < other.key || (key == other.key && position < other.position);
  }
};

struct SortPass {
  int64_t elements;
  int64_t width;
  int64_t kept;
  /// The length of the stretches that are sorted before this pass.
  int64_t stretch;
  const SortEntry* from;
  /// The last pass writes `positions` instead.
  SortEntry* to;
  int64_t* positions;

  __device__ void put(int64_t row, int64_t first, int64_t place, const SortEntry& entry) const {
    if (place >= kept) return;
    if (positions) {
      positions[row * kept + place] = entry.position;
    } else {
      to[row * width + first + place] = entry;
    }
  }
};

template <class T>
struct FirstSortPass {
  SortPass pass;
  const T* x;
  bool descending;
};

template <class T>
__global__ void count_kernel(const __grid_constant__ FirstSortPass<T> a) {
  const int64_t width = a.pass.width;
  for_each_item(a.pass.elements, [&](int64_t element) {
    const int64_t row = element / width;
    const auto entry_at = [&](int64_t position) {
      return SortEntry{ordered_bits(a.x[row * width + position], a.descending), position};
    };
    const SortEntry own = entry_at(element - row * width);
    const int64_t first = own.position / kFirstStretch * kFirstStretch;
    int64_t place = 0;
    for (int64_t other = first; other < lesser(first + kFirstStretch, width); ++other) {
      place += entry_at(other).precedes(own) ? 1 : 0;
    }
    a.pass.put(row, first, place, own);
  });
}

__global__ void merge_kernel(const __grid_constant__ SortPass a) {
  for_each_item(a.elements, [&](int64_t element) {
    const int64_t row = element / a.width;
    const int64_t at = element - row * a.width;
    const int64_t place = at & (a.stretch - 1);
    if (place >= a.kept) return;
    const SortEntry own = a.from[element];
    const int64_t sibling = (at - place) ^ a.stretch;
    int64_t low = 0;
    int64_t high = lesser(lesser(a.stretch, a.kept), a.width - sibling);
    while (low < high) {
      const int64_t middle = (low + high) / 2;
      if (a.from[row * a.width + sibling + middle].precedes(own)) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    a.put(row, at & ~(2 * a.stretch - 1), place + low, own);
  });
}

template <class T>
struct SearchArguments {
  const T* sorted;
  const T* values;
  int64_t width;
  int64_t values_in_row;
  int64_t count;
  SearchOrder order;
  int64_t* out;
};

template <class T>
__global__ void search_kernel(const __grid_constant__ SearchArguments<T> a) {
  for_each_item(a.count, [&](int64_t i) {
    const T* row = a.sorted + i / a.values_in_row * a.width;
    const uint64_t wanted = ordered_bits(a.values[i], a.order.descending);
    int64_t low = 0;
    for (int64_t high = a.width; low < high;) {
      const int64_t middle = (low + high) / 2;
      const uint64_t bits = ordered_bits(row[middle], a.order.descending);
      if (a.order.after_equal ? bits <= wanted : bits < wanted) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    a.out[i] = low;
  });
}

}  // namespace

void CudaKernels::search(const Tensor& sorted, const Tensor& values, SearchOrder order,
                         const Tensor& out) const {
  with_compute_type(values.dtype(), [&]<class T>(T) {
    launch(search_kernel<T>, thread_each(out.numel()),
           {on_gpu<T>(sorted), on_gpu<T>(values), sorted.size(1), values.size(1), out.numel(),
            order, on_gpu<int64_t>(out)});
  });
}

void CudaKernels::sort(const Tensor& x, bool descending, const Tensor& out) const {
  const int64_t width = x.shape()[1];
  const Tensor space =
      Tensor::empty({width > kFirstStretch ? 2 * x.numel() : 0, 2}, DType::int64, Device::cuda);
  SortEntry* spare = on_gpu<SortEntry>(space);
  SortPass pass{x.numel(),     width,   out.shape()[1],
                kFirstStretch, nullptr, spare + space.shape()[0] / 2,
                nullptr};
  const Grid grid = thread_each(x.numel());
  if (width <= kFirstStretch) pass.positions = on_gpu<int64_t>(out);
  with_compute_type(x.dtype(), [&]<class T>(T) {
    launch(count_kernel<T>, grid, {pass, on_gpu<T>(x), descending});
  });
  for (; pass.stretch < width; pass.stretch *= 2) {
    pass.from = pass.to;
    std::swap(pass.to, spare);
    if (2 * pass.stretch >= width) pass.positions = on_gpu<int64_t>(out);
    launch(merge_kernel, grid, pass);
  }
}

}  // namespace tessera::detail::cuda
