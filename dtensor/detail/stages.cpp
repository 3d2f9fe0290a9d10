#include "tessera/dtensor/detail/stages.h"

#include "tessera/base/detail/format.h"
#include "tessera/dtensor/detail/built_in.h"
#include "tessera/dtensor/detail/capturing.h"
#include "tessera/dtensor/detail/route.h"
#include "tessera/mesh/detail/common_mesh.h"

namespace tessera::detail {
namespace {

constexpr std::string_view kToStage = "to_stage";

/// A replay leaves the move to the op that needs it.
const BuiltIn<> kCrossing({.name = kToStage,
                           .gradient = pass_gradient,
                           .uses = uses_nothing(),
                           .composition = [](const Tensors& x, NoAttributes) -> Tensors {
                             return {x[0]};
                           }},
                          {.role = Role::redistribution});

/// Whether `copy` can serve again: a residual stream is used twice, and should travel once.
bool is_current(const DTensor& copy, const DTensor& x, const DeviceMesh& stage) {
  if (!copy.defined() || stage_of(copy.mesh()) != stage_of(stage)) return false;
  const Node* node = state_of(copy).history.node.get();
  return state_of(copy).version == state_of(x).version && current_capture() == nullptr &&
         (should_record({x}) ? node != nullptr && node->gradient : node == nullptr);
}

DTensor move_in_program_order(const DTensor& x, const DeviceMesh& stage) {
  TensorState& state = state_of(x);
  if (is_current(state.on_other_stage, x, stage)) return state.on_other_stage;
  const bool is_view = is_on_all_stages(x.mesh());
  DTensor y = is_view ? viewed_on_stage(x, stage)
                      : moved(kToStage, x, stage, layout_on_stage(x, stage).reduced());
  state_of(y).version = state.version;
  kCrossing.adopt({x}, {}, y);
  if (!is_view) state.on_other_stage = y;
  return y;
}

/// Whether `x` is on another mesh of the pipeline that `stage` is a stage of.
bool must_move(const DTensor& x, const DeviceMesh& stage) {
  const StageTag* tag = stage_of(stage);
  return tag != nullptr && !tag->is_shared() && stage_of(x.mesh()) != tag &&
         whole_mesh_of(x.mesh()).root() == tag->whole;
}

DeviceMesh as_it_runs(const DeviceMesh& stage) {
  const StageTag* tag = stage_of(stage);
  return tag && Staging::current().passes_through(*tag) ? stand_in_for(stage) : stage.root();
}

}  // namespace

void Staging::check_group(std::string_view op, const Communicator& group) const {
  for (const int rank : group.ranks()) {
    if (is_in_step[rank]) continue;
    fail(
        "{}: inside run_pipeline it would need rank {}, which is busy with another stage; leave "
        "the tensor on its own mesh(), or move it before or after the step",
        op, rank);
  }
}

void Staging::check_has_values(std::string_view op, const DTensor& x) const {
  const StageTag* tag = stage_of(x.mesh());
  if (tag == nullptr || !tag->stands_in || passes_through(*tag)) return;
  fail(
      "{}: a tensor of stage {} was kept from a call of run_pipeline's function in which that "
      "stage did not compute, and has no values; make it before the step or anew in each call, "
      "and return what you need as the loss",
      op, tag->stage());
}

void Staging::check_write(std::string_view op, const DTensor& x) const {
  const int64_t version = state_of(x).version;
  if (version < earlier_writes.begin || version >= earlier_writes.end) return;
  if (!is_on_all_stages(x.mesh())) return;
  fail(
      "{}: the target is on several stages, so run_pipeline would change it once for each call of "
      "its function; change it outside the step, or make it the buffer of a module in one stage",
      op);
}

DTensor without_data(const DeviceMesh& mesh, const Layout& layout, DType dtype) {
  return placeholder({mesh, layout, dtype, {}});
}

Layout layout_on_stage(const DTensor& x, const DeviceMesh& stage) {
  const Layout layout = lift(x.layout(), x.mesh(), x.mesh().root());
  if (!is_on_all_stages(x.mesh())) return layout;
  const StageTag& tag = *stage_of(stage);
  if ((layout.cut_dims() | layout.pending().dims).contains(tag.dim)) {
    fail(
        "{}: a tensor {} on {} is used in stage {}, but is not replicated along \"{}\"; give it "
        "Replicate there",
        kToStage, x.layout(), x.mesh(), tag.stage(), tag.whole.names()[tag.dim]);
  }
  return across_stage_dim(layout, tag.dim, stage.shape());
}

DTensor viewed_on_stage(const DTensor& x, const DeviceMesh& stage) {
  const Layout layout = layout_on_stage(x, stage);
  return stage.is_member() ? wrap(state_of(x).shard, stage, layout)
                           : without_data(stage, layout, x.dtype());
}

DTensor to_stage(const DTensor& x, const DeviceMesh& stage) {
  Staging::current().check_has_values(kToStage, x);
  const DeviceMesh target = as_it_runs(stage);
  if (!must_move(x, target)) return x;
  const StageTag* source = stage_of(x.mesh());
  if (source != nullptr && source->is_shared() && !source->serves(stage_of(target)->stage())) {
    const DeviceMesh first = make_stage_mesh(source->whole, source->dim, {source->places[0]});
    return to_stage(to_stage(x, first), target);
  }
  const Staging::Mover& mover = Staging::current().mover;
  return mover ? mover(x, target) : move_in_program_order(x, target);
}

std::vector<DTensor> on_latest_stage(const Operands& operands, int layout_operand) {
  DeviceMesh latest = operands[0]->mesh();
  bool differ = false;
  for (const DTensor* x : operands) {
    if (const std::optional<DeviceMesh> later = later_stage(latest, x->mesh())) {
      latest = as_it_runs(*later);
      differ = true;
    }
  }
  // With an operand from outside the pipeline, the op has its own error.
  const auto is_foreign = [&](const DTensor* x) {
    return whole_mesh_of(x->mesh()).root() != stage_of(latest)->whole;
  };
  if (!differ || std::ranges::any_of(operands, is_foreign)) return {};
  std::vector<DTensor> together;
  for (const DTensor* x : operands) {
    const bool needs_data = std::ssize(together) != layout_operand || !must_move(*x, latest);
    together.push_back(needs_data ? to_stage(*x, latest)
                                  : without_data(latest, layout_on_stage(*x, latest), x->dtype()));
  }
  return together;
}

}  // namespace tessera::detail
