#include "tessera/search/detail/plan_steering.h"

#include "tessera/autograd/detail/recomputed_op.h"
#include "tessera/base/detail/format.h"
#include "tessera/dtensor/detail/recipe.h"
#include "tessera/dtensor/distribute.h"
#include "tessera/dtensor/grad_mode.h"
#include "tessera/mesh/detail/mesh_dims.h"

namespace tessera::detail {
namespace {

/// Making a value again recurses through the ops before it, so a longer chain keeps some values.
constexpr int64_t kLongestChain = 256;

constexpr int64_t kShrinkageToKeep = 64;

int64_t pieces_of(const Layout& layout) {
  return group_size(layout.mesh_shape(), layout.cut_dims());
}

/// In a recomputed block, it keeps the smaller of the two tensors, if it must keep either.
DTensor redistributed(const DTensor& x, const Layout& target, bool recomputes) {
  if (target == x.layout()) return x;
  const auto move = [target](const std::vector<DTensor>& source) {
    return std::vector{source[0].redistribute(source[0].mesh(), target)};
  };
  const bool is_remade =
      recomputes && (state_of(x).recipe || pieces_of(target) < pieces_of(x.layout()));
  return (is_remade ? recompute_with_results(move, {x}) : move({x}))[0];
}

}  // namespace

PlanSteering::PlanSteering(const search::Plan& plan, const ModelOutline& outline, DeviceMesh mesh)
    : Steering(outline, std::move(mesh)), plan_(plan), data_(PlanData::of(plan_)) {
  for (const ModelOutline::Block& block : outline.blocks) {
    const auto found = data_.recomputed.find(block.name);
    by_block_.push_back(found == data_.recomputed.end() ? Recomputation::none : found->second);
  }
}

std::optional<Placements> PlanSteering::placements_on(const DeviceMesh& mesh,
                                                      const Placements& planned) const {
  Placements placements(mesh.ndim());
  for (size_t i = 0; i < planned.size(); ++i) {
    if (!has_dim(mesh, data_.mesh[i].name)) return std::nullopt;
    placements[mesh.dim(data_.mesh[i].name)] = planned[i];
  }
  return placements;
}

DTensor PlanSteering::place(const Tensor& whole, const Position& position) {
  const std::string& name = anchors()[position.anchor].name;
  const auto planned = data_.inputs.find(name);
  if (planned == data_.inputs.end()) {
    fail("{}: it has no input \"{}\"; search with a step that takes one, or add it to the file",
         data_.source, name);
  }
  const Placements placements = *placements_on(mesh(), planned->second);
  (void)Layout(whole.shape(), mesh().shape(), placements, text("input \"{}\"", name));
  const DTensor x = distribute_tensor(whole, mesh(), placements, {.from_own_copy = true});
  set_position(x, position);
  return x;
}

void PlanSteering::follow(const DTensor& /*x*/, const DTensor& moved, const Position& position) {
  set_position(moved, position);
}

/// A batch may have another size than in the search, so the closest shapes count.
const PlanData::Redistributions* PlanSteering::redistributions_for(const OpCall& call,
                                                                   const Position& position) const {
  const auto named = data_.activations.find(name_of(position, call.op.parts().name));
  if (named == data_.activations.end()) return nullptr;
  const Redistributions* closest = nullptr;
  int most_equal = -1;
  for (const Redistributions& entry : named->second) {
    const auto ndim = [](const DTensor* x) { return x->ndim(); };
    if (!std::ranges::equal(entry.shapes, call.operands, {}, &Shape::size, ndim)) continue;
    int equal = 0;
    for (int i = 0; i < call.operands.size(); ++i) {
      for (int dim = 0; dim < entry.shapes[i].size(); ++dim)
        equal += entry.shapes[i][dim] == call.operands[i]->shape()[dim] ? 1 : 0;
    }
    if (equal > most_equal) closest = &entry;
    most_equal = std::max(most_equal, equal);
  }
  return closest;
}

std::optional<Layout> PlanSteering::target_for(const DTensor& x, const Placements& planned,
                                               bool is_as_planned) {
  auto& [mesh, layout] = targets_[&planned];
  if (layout.identity() == nullptr || mesh != x.mesh() || layout.shape() != x.shape()) {
    const std::optional<Placements> placements = placements_on(x.mesh(), planned);
    if (!placements) return std::nullopt;
    try {
      layout = Layout(x.shape(), x.mesh().shape(), *placements, data_.source);
    } catch (const Error&) {
      if (is_as_planned) throw;
      return std::nullopt;
    }
    mesh = x.mesh();
  }
  const auto leaves_ranks_empty = [&sizes = layout.mesh_shape()](const DimLayout& dim) {
    return dim.extent() < group_size(sizes, dim.mesh_dims());
  };
  if (!is_as_planned && std::ranges::any_of(layout.dims(), leaves_ranks_empty)) return std::nullopt;
  // A plan lets a reduction stay pending, but never makes one.
  const Pending& pending = x.layout().pending();
  const MeshDimSet kept = pending.dims & layout.pending().dims;
  return kept.empty() ? layout.reduced() : layout.with_pending({kept, pending.op});
}

std::vector<DTensor> PlanSteering::run(const OpCall& call, const Position& position) {
  const int block = anchors()[position.anchor].block;
  const bool may_recompute = block >= 0 && !call.in_place && is_grad_enabled() &&
                             !RankContext::current().state<Recording>().saver;
  const Recomputation mode = may_recompute ? by_block_[block] : Recomputation::none;
  const bool recomputes = mode != Recomputation::none;

  std::vector<DTensor> operands;
  for (const DTensor* x : call.operands) {
    const Position* own = position_of(*x);
    if (own && (anchors()[own->anchor].block != block ||
                own->depth_in_block % kLongestChain == kLongestChain - 1))
      keep_for_backward(*x);
    operands.push_back(*x);
  }
  const Redistributions* planned = redistributions_for(call, position);
  const Redistributions none;
  const bool is_as_planned =
      planned && std::ranges::equal(planned->shapes, operands, {}, {}, &DTensor::shape);
  for (const auto& [i, placements] : (planned ? *planned : none).operands) {
    DTensor& x = operands[i];
    const std::optional<Layout> target = target_for(x, placements, is_as_planned);
    if (!target) continue;
    x = i == call.op.parts().traits.layout_operand ? zeros_view(x.mesh(), *target, x.dtype())
                                                   : redistributed(x, *target, recomputes);
  }

  std::vector<DTensor> results;
  if (mode == Recomputation::all || (recomputes && !call.op.parts().traits.is_costly())) {
    const auto again = [op = call.op.shared_from_this(),
                        attributes =
                            call.op.copy(call.attributes)](const std::vector<DTensor>& given) {
      std::vector<DTensor> made;
      op->apply(given, attributes.get(), &made);
      return made;
    };
    results = recompute_with_results(again, operands);
    // A recipe holds the operands, which a loss or a metric that the program keeps must not.
    const int64_t largest = std::ranges::max(operands, {}, [&](const DTensor& x) {
                              const Position* own = position_of(x);
                              return own && own->is_weight ? 0 : x.numel();
                            }).numel();
    for (const DTensor& y : results) {
      if (y.numel() <= 1 || y.numel() < largest / kShrinkageToKeep) keep_for_backward(y);
    }
  } else {
    call.op.apply(operands, call.attributes, &results, call.in_place);
  }

  for (const auto& [i, placements] : (planned ? *planned : none).results) {
    if (i >= std::ssize(results)) {
      fail("{}: {} has no result {}", data_.source, name_of(position, call.op.parts().name), i);
    }
    if (const std::optional<Layout> target = target_for(results[i], placements, is_as_planned))
      results[i] = redistributed(results[i], *target, recomputes);
  }
  for (const DTensor& y : results) set_position(y, position);
  return results;
}

}  // namespace tessera::detail
