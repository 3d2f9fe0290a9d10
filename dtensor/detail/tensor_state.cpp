#include "tessera/dtensor/detail/tensor_state.h"

#include <map>

#include "tessera/base/detail/format.h"
#include "tessera/collectives/detail/trial_world.h"
#include "tessera/dtensor/detail/capturing.h"
#include "tessera/dtensor/detail/engine_mode.h"
#include "tessera/dtensor/detail/recipe.h"
#include "tessera/dtensor/detail/route.h"
#include "tessera/dtensor/detail/stages.h"
#include "tessera/dtensor/grad_mode.h"

namespace tessera::detail {

void TensorState::refuse_undefined() {
  fail(
      "DTensor: the tensor is undefined: never assigned, or a gradient that backward has not "
      "reached");
}

DTensor reporting(const Placements& placements, DTensor x) {
  state_of(x).given = std::make_shared<const Placements>(placements);
  return x;
}

const DTensor* remembered_total(const DTensor& x) {
  const TensorState& state = state_of(x);
  const DTensor& reduced = state.reduced;
  const bool is_total = reduced.defined() && reduced.mesh() == state.mesh &&
                        reduced.layout().dims() == state.layout.dims();
  return is_total ? &reduced : nullptr;
}

std::optional<Operands> with_remembered_totals(const Operands& operands) {
  Operands totals = operands;
  for (const DTensor*& x : totals) {
    if (const DTensor* total = remembered_total(*x)) x = total;
  }
  return totals == operands ? std::nullopt : std::optional(totals);
}

bool has_pending_on_slice(const Operands& operands) {
  return std::ranges::any_of(operands, [](const DTensor* x) {
    return !x->layout().pending().empty() && x->mesh().size() < x->mesh().root().size();
  });
}

DTensor made_pending(const DTensor& total, const Layout& layout) {
  DTensor terms = moved("redistribute", total, total.mesh(), layout);
  if (total.layout().pending().empty() && !layout.pending().empty()) {
    state_of(terms).reduced = wrap(state_of(total).shard, total.mesh(), total.layout());
  }
  return terms;
}

DTensor kept_for_backward(const DTensor& x) {
  DTensor kept = x.detach();
  if (const DTensor* total = remembered_total(x)) {
    state_of(kept).shard = shard_in("redistribute", *total, x.layout());
  }
  return kept;
}

Device shard_device(const DeviceMesh& mesh) {
  const Grid& grid = grid_of(mesh);
  return grid.is_member ? grid.device : Device::meta;
}

Shape shard_shape(const DeviceMesh& mesh, const Layout& layout) {
  return layout.local_shape(grid_of(mesh).at);
}

namespace {

/// On a GPU, where a new one would cost a launch, a rank keeps one of each dtype.
Tensor zero(DType dtype, Device device) {
  if (device != Device::cuda) return Tensor::zeros({}, dtype, device);
  struct Zeros : std::map<DType, Tensor> {};
  Tensor& kept = RankContext::current().state<Zeros>()[dtype];
  if (!kept.defined()) kept = Tensor::zeros({}, dtype, device);
  return kept;
}

}  // namespace

DTensor zeros_view(const DeviceMesh& mesh, const Layout& layout, DType dtype) {
  const Layout reduced = layout.reduced();
  const PassingThrough uncounted(mesh);
  return wrap(zero(dtype, shard_device(mesh)).expand(shard_shape(mesh, reduced)), mesh, reduced);
}

void check_layout(std::string_view op, const Layout& layout, const DeviceMesh& mesh, DType dtype) {
  if (layout.identity() == nullptr) {
    fail("{}: the layout is empty; make it from a shape and placements", op);
  }
  if (layout.mesh_shape() != mesh.shape()) {
    fail("{}: the layout {} is for a mesh of shape {}, not for {}", op, layout, layout.mesh_shape(),
         mesh);
  }
  const ReduceOp pending = layout.pending().empty() ? ReduceOp::sum : layout.pending().op;
  if (is_complex(dtype) && pending != ReduceOp::sum && pending != ReduceOp::avg)
    fail("{}: {} can be Partial(sum) or Partial(avg), not Partial({})", op, dtype, pending);
  if (pending == ReduceOp::avg && !is_inexact(dtype)) {
    fail("{}: Partial(avg) needs a floating dtype, not {}; convert it, or use Partial(sum)", op,
         dtype);
  }
}

void check_in_place(std::string_view op, const DTensor& x) {
  if (is_grad_enabled() && x.needs_grad() && x.is_leaf()) {
    fail(
        "{}: a leaf that needs gradients cannot change in place while they are recorded; do it "
        "inside a NoGrad scope",
        op);
  }
  Staging::current().check_write(op, x);
}

void assign(DTensor& x, const DTensor& result) {
  TensorState& state = state_of(x);
  if (const Capture* capture = current_capture())
    capture->refuse_constant("the target of an in-place op", x);
  // Only a plan's steering makes them differ.
  if (result.layout().dims() != state.layout.dims())
    return assign(x, result.redistribute(state.mesh, state.layout.reduced()));
  const bool is_laid_out = result.layout() == state.layout || is_strict();
  const DTensor values = is_laid_out ? result : made_pending(result, state.layout);
  const TensorState& next = state_of(values);
  if (next.layout != state.layout) state.given.reset();
  state.shard = next.shard;
  state.layout = next.layout;
  state.reduced = next.reduced;
  state.recipe = next.recipe;
  const int64_t part = state.provenance.part_since_seeding;
  state.provenance = state_of(result).provenance;
  state.provenance.part_since_seeding = std::max(state.provenance.part_since_seeding, part);
  state.captured = state_of(result).captured;
  // A buffer, which outlives the step, does not become a part of it.
  if (state.site || is_grad_enabled()) state.site = state_of(result).site;
  state.version = next_write();
  if (is_grad_enabled()) state.history = state_of(result).history;
}

void note_write(TensorState& state) {
  state.reduced = {};
  state.recipe.reset();
  state.version = next_write();
}

const Tensor& writable_shard(DTensor& x) {
  TensorState& state = state_of(x);
  refuse_outside_trial("a write", state.mesh.world());
  note_write(state);
  state.shard.mutable_bytes();
  return state.shard;
}

}  // namespace tessera::detail
