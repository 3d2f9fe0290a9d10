#pragma once

#include <memory>
#include <vector>

#include "tessera/base/detail/format.h"
#include "tessera/dtensor/detail/propagation.h"
#include "tessera/dtensor/detail/route.h"
#include "tessera/dtensor/op_definition.h"

namespace tessera::detail {

class Halo;

/// An op with what, beside its rule, decides how it is planned.
struct PlannedOp {
  const Op* op;
  OpTraits::Planner planner = nullptr;
  bool has_composition = false;
  bool is_built_in = false;
};

/// What one rank does for every call with the same key. It holds no values.
struct OpPlan {
  PlannedOp op;
  DeviceMesh mesh;
  Signature call;
  uint64_t cost_model_version;
  /// Whether it has the permissions of strict mode.
  bool strict;
  /// Kept alive, since the key holds their addresses.
  std::vector<Layout> sources = {};
  /// The op's composition runs, and the rest is empty.
  bool composes = false;
  Candidate chosen = {};
  /// Null for an operand that stays as it is.
  std::vector<std::shared_ptr<const Route>> routes = {};
  /// For each operand and then each result; null where no dim slides, and none if that is in all.
  std::vector<std::shared_ptr<const Halo>> halos = {};
  std::vector<Shape> shapes = {};
  std::vector<DType> dtypes = {};
  Device device = Device::meta;
  /// A digest of the sources if the op reduces some of their dims, and else zero.
  uint64_t reduced_layouts = 0;
};

/// Refuses a call without operands, or with an undefined one.
inline void check_defined(std::string_view op, const Operands& operands) {
  if (operands.empty()) fail("{}: there are no operands", op);
  for (const DTensor* const& x : operands) {
    if (!x->defined()) fail("{}: operand {} is undefined", op, &x - operands.begin());
  }
}

/// How many plans this rank has had to make.
uint64_t plans_made();

/// The plan for a call, from the rank's cache. Operands on different slices of a root keep their
/// shards on the mesh that has the dims of all, and the plan is for that mesh.
std::shared_ptr<const OpPlan> plan_for(const PlannedOp& op, const Operands& operands,
                                       const Attributes& attributes);

}  // namespace tessera::detail
