#pragma once

#include <iosfwd>
#include <string>
#include <vector>

#include "tessera/base/dtype.h"
#include "tessera/placements/cost_model.h"
#include "tessera/placements/layout.h"

namespace tessera {

/// One step of a redistribution.
struct RedistributionStep {
  enum class Kind : uint8_t {
    /// Each rank keeps a part of what it has.
    slice,
    /// Replicas or padded shards become terms of a reduction, or a sum turns into a mean or back.
    make_partial,
    all_gather,
    all_to_all,
    all_reduce,
    reduce_scatter,
  };

  Kind kind;
  Layout from;
  Layout to;
  /// The mesh dims along which it communicates.
  MeshDimSet dims;
  /// What a rank receives, on average.
  double bytes = 0;
  double seconds = 0;
};

/// The way from one layout to another, the same on every rank.
struct RedistributionPlan {
  std::vector<RedistributionStep> steps;

  bool communicates() const;
  double bytes() const;
  double seconds() const;
};

/// The cheapest plan. With nothing pending it is one step, in which each rank receives exactly what
/// it lacks. The layouts have the same shape and mesh shape.
RedistributionPlan plan_redistribution(const Layout& source, const Layout& target, DType dtype,
                                       const Links& links);

std::string_view to_string(RedistributionStep::Kind kind);
/// "reduce_scatter along [1] to (Shard(0), Shard(1)), 96 bytes; ..."
std::string to_string(const RedistributionPlan& plan);
std::ostream& operator<<(std::ostream& out, const RedistributionPlan& plan);

namespace detail {

/// A good plan found without a search, for pricing many candidates. It communicates only if the
/// cheapest does.
RedistributionPlan direct_plan(const Layout& source, const Layout& target, DType dtype,
                               const Links& links);

}  // namespace detail
}  // namespace tessera
