#pragma once

// How tensors come from one stage of a pipeline to another. An op runs on the latest stage among
// its operands, and the others are brought there, so a model needs no code for its stages.

#include <functional>
#include <optional>
#include <vector>

#include "tessera/dtensor/detail/tensor_state.h"
#include "tessera/mesh/detail/stage_mesh.h"

namespace tessera::detail {

/// A rank's state while it follows a pipeline's schedule. At other times all ranks go through all
/// stages in the order of the program, and a tensor crosses by a redistribution.
struct Staging {
  static constexpr int kNoStage = -1;
  using Mover = std::function<DTensor(const DTensor& x, const DeviceMesh& stage)>;

  /// The only stage that computes. The rank passes through the others, its own too.
  std::optional<int> running;
  /// It takes the place of the redistribution.
  Mover mover;
  /// By world rank: those that run the same actions as this one. No other can join a collective.
  std::vector<bool> is_in_step;

  /// The versions that writes got in this step, before the present call of its function.
  Run earlier_writes = {};

  static Staging& current() { return RankContext::current().state<Staging>(); }
  bool passes_through(const StageTag& tag) const { return running && !tag.serves(*running); }
  /// Refuses a collective that `op` would make with ranks that are busy with other stages.
  void check_group(std::string_view op, const Communicator& group) const;
  /// Refuses an `x` that stood in for values in another call of a step's function.
  void check_has_values(std::string_view op, const DTensor& x) const;
  /// Refuses a write that each of the calls for a micro-batch would repeat.
  void check_write(std::string_view op, const DTensor& x) const;
};

/// `x` on the root of `stage`, with its gradient. It is `x` itself if it is there already, or if
/// `stage` is no stage of a pipeline whose meshes `x` is on.
DTensor to_stage(const DTensor& x, const DeviceMesh& stage);

/// The operands on the latest of their stages, or none if they need no moving. Of the operand
/// `layout_operand`, only the layout is taken there.
std::vector<DTensor> on_latest_stage(const Operands& operands, int layout_operand = -1);

/// Whether the ranks of every stage that may use a tensor on `mesh` hold it already.
inline bool is_on_all_stages(const DeviceMesh& mesh) {
  const StageTag* tag = stage_of(mesh);
  return tag == nullptr || tag->is_shared();
}

/// The layout that `x` has once it is on `stage`.
Layout layout_on_stage(const DTensor& x, const DeviceMesh& stage);
/// An `x` that is on all stages as the ranks of `stage` hold it, without a history.
DTensor viewed_on_stage(const DTensor& x, const DeviceMesh& stage);

/// Zeros without memory, in any layout.
DTensor without_data(const DeviceMesh& mesh, const Layout& layout, DType dtype);

}  // namespace tessera::detail
