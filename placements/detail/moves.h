#pragma once

#include <optional>
#include <vector>

#include "tessera/placements/planner.h"

namespace tessera::detail {

/// The priced steps that lead towards one target. A path of them ends at `goal()`, which has the
/// target's cuts and only those of its pending dims that the source has too. It also keeps the
/// source's cuts along mesh dims that become pending. `finish` does the rest.
class Moves {
 public:
  using Step = RedistributionStep;

  Moves(const Layout& source, const Layout& target, DType dtype, const Links& links);

  const Layout& goal() const { return goal_; }
  /// The mesh dims that must still be reduced.
  MeshDimSet unreduced(const Layout& layout) const {
    return layout.pending().dims - goal_.pending().dims;
  }

  /// Every step worth trying from `layout`.
  std::vector<Step> from(const Layout& layout) const;
  /// The greedy one: slice if possible, then reduce, then exchange.
  Step greedy(const Layout& layout) const;
  RedistributionPlan finish(std::vector<Step> path) const;

 private:
  /// `layout` cut along `dims` too, as like the target as its own cuts allow.
  Layout refine(const Layout& layout, MeshDimSet dims) const;
  MeshDimSet sliceable(const Layout& layout) const;
  Step exchange(const Layout& layout, const Layout& next) const;
  Step all_reduce(const Layout& layout, MeshDimSet dims) const;
  Step reduce_scatter(const Layout& layout, MeshDimSet dims) const;
  Step priced(Step::Kind kind, const Layout& from, const Layout& to, MeshDimSet dims,
              double elements) const;

  Layout target_;
  Layout goal_;
  DType dtype_;
  const Links& links_;
};

}  // namespace tessera::detail
