#pragma once

#include "tessera/ops/detail/windows.h"
#include "tessera/ops/tensor_index.h"

namespace tessera::detail {

/// A list of indices, checked against a shape and sorted into three steps, as PyTorch applies them.
/// For x[2, 1:, None, i, j] of the shape [4, 5, 6, 7, 8]:
///
///   the windows 2:3 and 1:5 leave                              [1, 4, 6, 7, 8]
///   `arranged` drops and adds dims, and merges those picked    [4, 1, 42, 8]
///   and `picks`, here i * 7 + j, index the merged dim
class Subscript {
 public:
  Subscript(std::string_view op, const Shape& shape, const std::vector<indexing::Index>& indices);

  /// The one that keeps the least comes first.
  const std::vector<Slicing>& windows() const { return windows_; }
  /// The second step, and its reverse.
  DTensor arranged(const DTensor& windowed) const;
  DTensor restored(const DTensor& arranged) const;
  /// Whether those two would change nothing.
  bool is_arranged() const;

  /// Undefined if no index is a tensor; else a mask of one dim, or integers.
  const DTensor& picks() const { return picks_; }
  /// The merged dim.
  int dim() const { return dim_; }

 private:
  struct Pick {
    /// Counted after dims are dropped and added.
    int dim;
    DTensor index;
  };

  std::vector<Pick> sort_indices(const Shape& shape, const std::vector<indexing::Index>& indices);
  void place_picked_dims(const std::vector<Pick>& picks);
  DTensor merged_index(const std::vector<Pick>& picks) const;

  std::string_view op_;
  std::vector<Slicing> windows_;
  Dims dropped_;
  Dims added_;
  /// The shape between those and the permutation `order_`, which brings the picked dims together.
  Shape shape_;
  Dims order_;
  Shape picked_extents_;
  int dim_ = 0;
  DTensor picks_;
};

}  // namespace tessera::detail
