#pragma once

#include "tessera/ops/detail/support.h"

namespace tessera::detail {

/// The indices of a dim at which a mask is true. Each stays on its rank, so the shorter dim is
/// ragged, and only counts travel.
///
/// Let two ranks hold the mask as [1, 0, 1] and [0, 0, 1]. They exchange the counts 2 and 1, and
/// the dim of 3 is then cut into pieces of those sizes.
///
/// A rank outside the mesh cannot know the count, and takes it to be `assumed_count`.
class Compaction {
 public:
  /// `mask` has one dim, and is for `dim` of tensors that lie like `x`.
  Compaction(std::string_view op, const DTensor& mask, const DTensor& x, int dim,
             int64_t assumed_count = 0);

  int64_t count() const { return places_->packed.extent(); }
  /// The indices themselves, as int64.
  DTensor indices() const;
  /// `x` with only those indices, and the reverse, with zeros at the others.
  DTensor pack(const DTensor& x) const;
  DTensor unpack(const DTensor& packed) const;

  struct Places {
    std::string_view op;
    DeviceMesh mesh;
    int dim;
    DimLayout full;
    DimLayout packed;
    /// Of the true elements in this rank's piece of `full`.
    Tensor positions;
  };

 private:
  std::shared_ptr<const Places> places_;
};

}  // namespace tessera::detail
