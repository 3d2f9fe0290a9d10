#pragma once

#include <string_view>
#include <vector>

#include "tessera/tensor/tensor.h"

namespace tessera::detail {

/// Some elements of a tensor, numbered in row-major order. It keeps the storage alive, and writes
/// to it do not unshare: only write to a region of a tensor that nobody else can see.
class Region {
 public:
  /// One level of the walk over the elements: offsets are `index * stride` elements.
  struct Level {
    Runs indices;
    int64_t stride;
  };

  Region() = default;
  explicit Region(Tensor tensor);
  Region(const Tensor& tensor, const Selection& selection);
  /// The elements [first, first + count) of a contiguous tensor.
  Region(const Tensor& tensor, int64_t first, int64_t count);

  /// The same elements in `copy`, which mirrors the whole storage of `tensor()`.
  Region in_copy(const Tensor& copy) const;

  const Tensor& tensor() const { return tensor_; }
  int64_t numel() const { return numel_; }
  /// Outermost first, with dims that are adjacent in memory merged. None if it is dense.
  const std::vector<Level>& levels() const { return levels_; }
  /// Whether the elements lie in one stretch from `base()`.
  bool is_dense() const { return levels_.empty(); }
  std::byte* base() const { return base_; }

 private:
  Tensor tensor_;
  std::byte* base_ = nullptr;
  int64_t numel_ = 0;
  std::vector<Level> levels_;
};

void check_selection(std::string_view op, const Selection& selection, const Shape& shape);

/// Copies between regions with the same dtype and number of elements.
void copy_region(const Region& from, const Region& to);

}  // namespace tessera::detail
