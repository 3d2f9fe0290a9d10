#pragma once

#include <vector>

#include "tessera/placements/placement.h"

#include "tests/support/dice.h"

namespace tessera::testing {

using Indices = std::vector<int64_t>;

/// Random placements, with the indices that they give each coordinate. Those are worked out on
/// plain lists, without `Layout` or `Split::piece`, and so are a reference for both.
class DrawnLayout {
 public:
  /// A mesh dim may be pending if `pending` lists reductions to choose from.
  DrawnLayout(Dice& dice, const Shape& shape, const Shape& mesh_shape,
              const std::vector<ReduceOp>& pending = {});

  const Placements& placements() const { return placements_; }
  /// The mesh dims that are Partial, and their reduction.
  const Dims& pending_dims() const { return pending_dims_; }
  ReduceOp op() const { return op_; }

  /// The indices of one tensor dim that the rank at `at` holds, ascending.
  Indices held(int dim, const Coordinate& at) const;
  Shape local_shape(const Coordinate& at) const;
  /// The row-major positions in the whole tensor of that rank's elements, ascending.
  Indices elements(const Coordinate& at) const;

 private:
  struct Factor {
    int64_t size;
    /// The mesh dims that cut it, in order, and the piece for each of their coordinates.
    Dims cuts;
    std::vector<Indices> pieces;
  };

  void cut_dim(Dice& dice, int dim, const std::vector<int>& mesh_dims);

  Shape shape_;
  Shape mesh_shape_;
  Placements placements_;
  Dims pending_dims_;
  ReduceOp op_ = ReduceOp::sum;
  std::vector<std::vector<Factor>> factors_;
};

/// Up to `most_dims` small extents, among them 0, 1, primes and some with many factors.
Shape draw_shape(Dice& dice, int most_dims);
/// One to three sizes whose product is `ranks`.
Shape draw_mesh_shape(Dice& dice, int64_t ranks);

/// `row * width + column` for each row and column.
Indices product(const Indices& rows, const Indices& columns, int64_t width);
Runs to_runs(const Indices& ascending);

}  // namespace tessera::testing
