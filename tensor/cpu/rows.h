#pragma once

#include <array>
#include <span>

#include "tessera/tensor/cpu/parallel.h"
#include "tessera/tensor/tensor.h"

namespace tessera::detail::cpu {

/// The most elements that a kernel converts at a time, on its stack.
constexpr int64_t kBlock = 1024;

/// Converts `count` elements between any dtypes. Strides are in elements.
void convert(const std::byte* from, DType from_type, int64_t from_stride, std::byte* to,
             DType to_type, int64_t to_stride, int64_t count);

/// Walks up to four tensors, broadcast to the first one's shape, in rows that are as long as
/// their strides allow.
class Rows {
 public:
  using Pointers = std::array<std::byte*, 4>;

  explicit Rows(std::span<const Tensor* const> tensors);

  /// The distance of a row's elements in tensor `t`, in elements.
  int64_t stride(int t) const { return strides_[t].back(); }

  /// Calls `body(pointers, count)` for pieces of rows of at most `longest` elements.
  template <class Body>
  void for_each(int64_t longest, const Body& body) const {
    parallel_for(numel(shape_), 1, [&](int64_t begin, int64_t end) {
      const int last = shape_.size() - 1;
      Coordinate at = unravel(begin, shape_);
      while (begin < end) {
        const int64_t count = std::min({longest, shape_[last] - at[last], end - begin});
        body(pointers_at(at), count);
        begin += count;
        at[last] += count;
        for (int dim = last; dim > 0 && at[dim] == shape_[dim]; --dim) {
          at[dim] = 0;
          ++at[dim - 1];
        }
      }
    });
  }

 private:
  Pointers pointers_at(const Coordinate& at) const {
    Pointers pointers = bases_;
    for (int t = 0; t < count_; ++t) {
      int64_t offset = 0;
      for (int dim = 0; dim < shape_.size(); ++dim) offset += at[dim] * strides_[t][dim];
      pointers[t] += offset * item_sizes_[t];
    }
    return pointers;
  }

  int count_;
  Shape shape_;
  std::array<Shape, 4> strides_;
  std::array<int64_t, 4> item_sizes_{};
  Pointers bases_{};
};

}  // namespace tessera::detail::cpu
