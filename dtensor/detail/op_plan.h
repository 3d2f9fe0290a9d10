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

/// What one rank does for every call with the same key. It holds no values. What every call reads
/// stands first and together, since a plan has mostly left the caches when its op comes round
/// again.
struct OpPlan {
  /// This rank's shard of a result.
  struct Result {
    Shape shape;
    DType dtype;
    /// A copy of the chosen one, which lies further away.
    Layout layout;
  };

  PlannedOp op;
  DeviceMesh mesh;
  uint64_t cost_model_version;
  /// Whether it has the permissions of strict mode.
  bool strict;
  /// The op's composition runs, and there are no results or routes.
  bool composes = false;
  /// Whether any operand has a route.
  bool moves_operands = false;
  Device device = Device::meta;
  /// A digest of the sources if the op reduces some of their dims, and else zero.
  uint64_t reduced_layouts = 0;
  /// For each operand, a number that stands for its layout and dtype.
  SmallVector<uint64_t, 3> operand_keys = {};
  std::vector<Result> results = {};
  /// For each operand and then each result; null where no dim slides, and none if that is in all.
  std::vector<std::shared_ptr<const Halo>> halos = {};
  Signature call;

  /// Kept alive, since the keys hold their addresses.
  std::vector<Layout> sources = {};
  Candidate chosen = {};
  /// Null for an operand that stays as it is.
  std::vector<std::shared_ptr<const Route>> routes = {};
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
///
/// The result is a slot of the cache, which the next call may fill anew. A caller may empty it, or
/// put any plan of this rank there.
std::shared_ptr<const OpPlan>& plan_for(const PlannedOp& op, const Operands& operands,
                                        const Attributes& attributes);

}  // namespace tessera::detail
