#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "tessera/placements/mesh_dim_set.h"
#include "tessera/placements/split.h"

namespace tessera::detail {

struct Cut {
  int mesh_dim;
  Split split;

  bool operator==(const Cut&) const = default;
};

/// A tensor dim is a row-major product of factors. Each cut divides what the one before it left.
struct DimFactor {
  int64_t size;
  std::vector<Cut> cuts;

  bool operator==(const DimFactor&) const = default;
};

/// The indices start, start + step, ..., `count` in all. The step may be negative.
struct Window {
  int64_t start = 0;
  int64_t count = 0;
  int64_t step = 1;

  /// Those i in [0, count) for which start + i * step is in `indices`.
  Runs positions_in(const Runs& indices) const;
  /// start + i * step for each i in `positions`.
  Runs image(const Runs& positions) const;
};

/// Which indices of one tensor dim each mesh coordinate holds. It is always in normal form, so
/// equal index sets compare equal however they were described.
class DimLayout {
 public:
  /// A dim that every rank holds whole.
  explicit DimLayout(int64_t extent = 1) : extent_(extent) {}
  /// The splits must have passed their `check`.
  DimLayout(const Shape& mesh_shape, std::vector<DimFactor> factors);
  /// From the indices at each coordinate, which depend on `dims` alone and cover the dim once.
  DimLayout(const Shape& mesh_shape, int64_t extent, MeshDimSet dims,
            const std::function<Runs(const Coordinate&)>& indices);

  int64_t extent() const { return extent_; }
  MeshDimSet mesh_dims() const { return mesh_dims_; }
  bool is_cut() const { return !mesh_dims_.empty(); }
  /// None if the dim is not cut.
  std::span<const DimFactor> factors() const;

  /// The one function from a coordinate to global indices. Everything else asks it.
  Runs indices(const Coordinate& at) const;
  int64_t size(const Coordinate& at) const;

  /// Whether every coordinate holds at least what it holds in `other`.
  bool contains(const DimLayout& other) const;

  /// With only the cuts along `dims`. Cuts below a dropped one become chunks, unless zigzag.
  DimLayout keeping(MeshDimSet dims) const;
  /// With each piece cut into chunks along one more mesh dim.
  DimLayout cut_by(const Shape& mesh_shape, int mesh_dim) const;
  /// The same along several, in their order.
  DimLayout cut_by(const Shape& mesh_shape, MeshDimSet dims) const;
  /// The layout of a slice whose data stays where it is.
  DimLayout window(const Window& window) const;
  /// The layout with `count` consecutive indices in place of each piece, or as many as that has.
  DimLayout with_pieces_of_at_most(int64_t count) const;
  /// The layout of two dims merged into one, with the data staying where it is.
  static DimLayout merge(const DimLayout& outer, const DimLayout& inner);
  /// The reverse of `merge`, if the pieces are products. `inner` divides the extent.
  std::optional<std::pair<DimLayout, DimLayout>> unmerge(int64_t inner) const;

  uint64_t hash() const;
  friend bool operator==(const DimLayout& a, const DimLayout& b);

 private:
  struct Cuts;

  void set_factors(const Shape& mesh_shape, std::vector<DimFactor> normal_form);
  std::vector<DimFactor> copy_factors() const;

  int64_t extent_ = 1;
  MeshDimSet mesh_dims_;
  std::shared_ptr<const Cuts> cuts_;
};

}  // namespace tessera::detail
