#pragma once

#include <iosfwd>
#include <memory>
#include <string>
#include <vector>

#include "tessera/base/handle.h"
#include "tessera/placements/dim_layout.h"
#include "tessera/placements/placement.h"
#include "tessera/placements/printing.h"

namespace tessera {

/// A reduction that is still to be carried out along some mesh dims.
struct Pending {
  MeshDimSet dims;
  ReduceOp op = ReduceOp::sum;

  bool empty() const { return dims.empty(); }
  bool operator==(const Pending&) const = default;
};

/// Which global indices of a tensor each mesh coordinate holds, and what is pending on them.
/// Layouts are immutable and interned: two are equal when every coordinate holds the same indices
/// under the same pending reduction, and comparing or hashing one takes constant time.
class Layout {
 public:
  Layout() = default;
  /// Errors name `op`.
  Layout(const Shape& shape, const Shape& mesh_shape, const Placements& placements,
         std::string_view op = "Layout");
  /// No mesh dim may cut two dims, or cut one and be pending.
  Layout(const Shape& mesh_shape, std::vector<detail::DimLayout> dims, Pending pending);
  static Layout replicated(const Shape& shape, const Shape& mesh_shape);

  const Shape& shape() const { return data_->shape; }
  const Shape& mesh_shape() const { return data_->mesh_shape; }
  int ndim() const { return shape().size(); }
  const std::vector<detail::DimLayout>& dims() const { return data_->dims; }
  const Pending& pending() const { return data_->pending; }
  /// The mesh dims that cut some tensor dim, or the given one.
  MeshDimSet cut_dims() const { return data_->cut_dims; }
  MeshDimSet cut_dims(int dim) const { return dims()[dim].mesh_dims(); }

  /// The global indices that the rank at `at` holds. It stores them in ascending order.
  Selection indices(const Coordinate& at) const;
  Shape local_shape(const Coordinate& at) const;

  /// The plainest placements that give this layout.
  Placements placements() const;

  Layout with_pending(Pending pending) const;
  /// The layout after the pending reduction: Partial becomes Replicate.
  Layout reduced() const { return pending().empty() ? *this : with_pending({}); }

  /// The same on every rank.
  uint64_t hash() const { return data_->hash; }
  /// Differs between any two layouts that are alive.
  const void* identity() const { return data_.get(); }
  bool operator==(const Layout&) const = default;

 private:
  struct Data {
    Shape shape;
    Shape mesh_shape;
    std::vector<detail::DimLayout> dims;
    Pending pending;
    MeshDimSet cut_dims;
    uint64_t hash;
  };
  class Table;

  static constexpr char kType[] = "Layout";
  detail::Handle<const Data, kType> data_;
};

/// "[5, 8] (Shard(0), Replicate)"
std::string to_string(const Layout& layout);
std::ostream& operator<<(std::ostream& out, const Layout& layout);

}  // namespace tessera
