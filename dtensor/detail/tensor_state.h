#pragma once

#include <memory>

#include "tessera/base/detail/scoped.h"
#include "tessera/base/rank_context.h"
#include "tessera/dtensor/detail/graph.h"
#include "tessera/dtensor/dtensor.h"
#include "tessera/dtensor/op.h"
#include "tessera/mesh/detail/mesh_state.h"

namespace tessera::detail {

class Site;

/// What the handles of one tensor share.
struct TensorState {
  TensorState(Tensor&& shard, DeviceMesh mesh, Layout layout)
      : shard(std::move(shard)), mesh(std::move(mesh)), layout(std::move(layout)) {}

  /// A rank outside the mesh has the first rank's shard on `meta`, so no op needs a case for it.
  Tensor shard;
  DeviceMesh mesh;
  Layout layout;
  /// The placements that the user gave, if any.
  std::shared_ptr<const Placements> given;
  /// The result of the pending reduction, or a rank's share of it, once something has needed it.
  /// It only spares collectives: no layout may depend on it, since ranks read different things.
  DTensor reduced;
  /// The copy that a later stage of a pipeline was last given.
  DTensor on_other_stage;
  Provenance provenance;
  Edge history;
  CapturedValue captured;
  std::shared_ptr<const Site> site;
  /// If set, backward calls it in place of keeping the data.
  std::shared_ptr<const Recipe> recipe;
  /// The number of the last write to it; -1 before any.
  int64_t version = -1;

  static TensorState& of(const DTensor& x) {
    if (!x.state_) refuse_undefined();
    return *x.state_;
  }
  [[noreturn]] static void refuse_undefined();
  /// How many handles name the tensor.
  static int64_t handles(const DTensor& x) { return x.state_.use_count(); }

  static DTensor make(Tensor&& shard, const DeviceMesh& mesh, const Layout& layout) {
    DTensor x;
    x.state_ = std::make_shared<TensorState>(std::move(shard), mesh, layout);
    return x;
  }
};

inline TensorState& state_of(const DTensor& x) { return TensorState::of(x); }

/// A tensor from a shard that is known to fit.
inline DTensor wrap(Tensor shard, const DeviceMesh& mesh, const Layout& layout) {
  return TensorState::make(std::move(shard), mesh, layout);
}

/// Makes `x` report `placements`, which describe its layout.
DTensor reporting(const Placements& placements, DTensor x);

/// All of `x` with nothing pending, if it remembers that; else null.
const DTensor* remembered_total(const DTensor& x);

/// The operands with each total that is remembered in place of its terms; empty if none is.
std::optional<Operands> with_remembered_totals(const Operands& operands);

/// Whether a pending operand is on a slice, and so may have been read there and not on the others.
bool has_pending_on_slice(const Operands& operands);

/// `total` as a tensor with the same cuts and the pending reduction of `layout`, which remembers
/// it. The terms are the total and identities, so they take no memory of their own.
DTensor made_pending(const DTensor& total, const Layout& layout);

/// `x` without its history, and without its terms if it remembers their total.
DTensor kept_for_backward(const DTensor& x);

/// Where this rank keeps its shards of the tensors on `mesh`, and the shape of one.
Device shard_device(const DeviceMesh& mesh);
Shape shard_shape(const DeviceMesh& mesh, const Layout& layout);

/// While it lives, a dry run does not charge a rank for work on a mesh that it is not in.
class PassingThrough {
 public:
  explicit PassingThrough(const DeviceMesh& mesh) {
    if (!mesh.is_member()) unwatched_.emplace(RankContext::current().sinks, Sinks());
  }

 private:
  using Sinks = std::vector<EventSink*>;

  std::optional<Scoped<Sinks>> unwatched_;
};

/// A tensor of zeros that takes no memory, for passing a layout where an operand is expected.
DTensor zeros_view(const DeviceMesh& mesh, const Layout& layout, DType dtype);

/// Refuses a layout that is not for `mesh`, or whose pending reduction `dtype` cannot have.
void check_layout(std::string_view op, const Layout& layout, const DeviceMesh& mesh, DType dtype);

/// Refuses an in-place `op` on a leaf while gradients are being recorded.
void check_in_place(std::string_view op, const DTensor& x);
/// Gives `x` the values of `result`, in its own cuts, and that history if gradients are being
/// recorded. Outside strict mode, `x` keeps its pending reduction.
void assign(DTensor& x, const DTensor& result);
/// Before its shard is changed in place: forgets what was derived from the old values.
void note_write(TensorState& state);
/// The shard of `x`, contiguous and its own, to be written to.
const Tensor& writable_shard(DTensor& x);

}  // namespace tessera::detail
