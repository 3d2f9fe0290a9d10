#include <algorithm>

#include "tessera/base/detail/format.h"
#include "tessera/tensor/cpu/copy_bytes.h"
#include "tessera/tensor/cpu/cpu_kernels.h"
#include "tessera/tensor/detail/scatter_sums.h"

namespace tessera::detail::cpu {
namespace {

int64_t stretch_of(const Tensor& positions) {
  return positions.strides()[2] == 0 ? positions.shape()[2] : 1;
}

/// Calls `body(dense, indexed, count)` for stretches of elements that share a position: their
/// offset in a tensor shaped like `positions`, and in one with `extent` in the middle, or -1.
template <class Body>
void for_each_stretch(const Tensor& positions, int64_t extent, const Body& body) {
  const Shape& shape = positions.shape();
  const Shape& strides = positions.strides();
  const int64_t inner = shape[2];
  const int64_t stretch = stretch_of(positions);
  for (int64_t o = 0; o < shape[0]; ++o) {
    for (int64_t j = 0; j < shape[1]; ++j) {
      const int64_t* row = input<int64_t>(positions) + o * strides[0] + j * strides[1];
      for (int64_t i = 0; i < inner; i += stretch) {
        const int64_t position = row[i * strides[2]];
        body((o * shape[1] + j) * inner + i,
             position < 0 ? -1 : (o * extent + position) * inner + i, stretch);
      }
    }
  }
}

/// Adds floats where an element may get more than `kDirectTerms` of them.
template <class T>
[[gnu::flatten]] void add_many(const Tensor& source, const Tensor& positions, const Tensor& out) {
  const int64_t stretch = stretch_of(positions);
  // For each stretch of `out`, its terms so far, or kDirectTerms plus its place in `crowded`
  // plus 1.
  std::vector<uint32_t> counts(out.numel() / stretch);
  std::vector<T*> crowded;
  std::vector<double> rests;
  for_each_stretch(positions, out.shape()[1], [&](int64_t dense, int64_t indexed, int64_t count) {
    if (indexed < 0) return;
    const T* from = input<T>(source) + dense;
    T* to = output<T>(out) + indexed;
    uint32_t& seen = counts[count > 1 ? indexed / count : indexed];
    if (seen < kDirectTerms) {
      ++seen;
      if (count == 1) return void(*to += *from);
      for (int64_t i = 0; i < count; ++i) to[i] += from[i];
      return;
    }
    if (seen == kDirectTerms) {
      crowded.push_back(to);
      rests.resize(rests.size() + count);
      seen += crowded.size();
    }
    double* rest = rests.data() + (seen - kDirectTerms - 1) * count;
    for (int64_t i = 0; i < count; ++i) rest[i] += from[i];
  });
  const double* rest = rests.data();
  for (T* to : crowded) {
    for (int64_t i = 0; i < stretch; ++i) to[i] = static_cast<T>(to[i] + *rest++);
  }
}

}  // namespace

void CpuKernels::locate(std::string_view op, const Tensor& indices, const Runs& held,
                        int64_t extent, const Tensor& out) const {
  const std::span given(input<int64_t>(indices), out.numel());
  int64_t* positions = output<int64_t>(out);
  const auto is_outside = [extent](int64_t index) {
    return static_cast<uint64_t>(index) >= static_cast<uint64_t>(extent);
  };
  const auto refuse_outside = [&] {
    const auto found = std::ranges::find_if(given, is_outside);
    if (found == given.end()) return;
    fail("{}: the index {} is out of range; it must be at least 0 and below {}", op, *found,
         extent);
  };
  if (held.run_count() == 1) {
    // Without a branch, since a random index is as likely to be held as not.
    const Run run = *held.begin();
    int64_t signs = 0;
    for (size_t i = 0; i < given.size(); ++i) {
      const int64_t position = given[i] - run.begin;
      signs |= given[i] | (extent - 1 - given[i]);
      positions[i] = position | ((position | (run.end - 1 - given[i])) >> 63);
    }
    if (signs < 0) refuse_outside();
    return;
  }
  refuse_outside();
  std::vector<int64_t> before = {0};
  for (const Run run : held) before.push_back(before.back() + run.size());
  std::ranges::transform(given, positions, [&](int64_t index) {
    const Run* run =
        std::ranges::partition_point(held, [index](Run other) { return other.end <= index; });
    const bool found = run != held.end() && run->begin <= index;
    return found ? before[run - held.begin()] + index - run->begin : -1;
  });
}

void CpuKernels::gather(const Tensor& x, const Tensor& positions, const Tensor& out) const {
  with_item_type(item_size(x.dtype()), [&]<class T>(T) {
    for_each_stretch(positions, x.shape()[1], [&](int64_t dense, int64_t indexed, int64_t count) {
      T* to = output<T>(out) + dense;
      if (indexed < 0) return void(std::fill_n(to, count, T(0)));
      if (count == 1) return void(*to = input<T>(x)[indexed]);
      copy_bytes(reinterpret_cast<std::byte*>(to), x.bytes() + indexed * sizeof(T),
                 count * int64_t{sizeof(T)});
    });
  });
}

void CpuKernels::scatter(const Tensor& source, const Tensor& positions, std::optional<ReduceOp> op,
                         const Tensor& out) const {
  if (!op) {
    return with_item_type(item_size(out.dtype()), [&]<class T>(T) {
      for_each_stretch(positions, out.shape()[1],
                       [&](int64_t dense, int64_t indexed, int64_t count) {
                         if (indexed >= 0)
                           std::copy_n(input<T>(source) + dense, count, output<T>(out) + indexed);
                       });
    });
  }
  const MapOp step = step_of(*op);
  if (step == MapOp::add && is_floating(out.dtype()) && positions.shape()[1] > kDirectTerms) {
    return with_float_type(out.dtype(), [&]<class T>(T) { add_many<T>(source, positions, out); });
  }
  with_compute_type(out.dtype(), [&]<class T>(T) {
    for_each_stretch(positions, out.shape()[1], [&](int64_t dense, int64_t indexed, int64_t count) {
      if (indexed < 0) return;
      const T* from = input<T>(source) + dense;
      T* to = output<T>(out) + indexed;
      for (int64_t i = 0; i < count; ++i) to[i] = reduction_step(step, to[i], from[i]);
    });
  });
}

}  // namespace tessera::detail::cpu
