#include "tessera/dtensor/redistribute.h"

#include <array>

#include "tessera/base/detail/format.h"
#include "tessera/base/rank_context.h"
#include "tessera/dtensor/detail/built_in.h"
#include "tessera/dtensor/detail/layout_ops.h"
#include "tessera/dtensor/detail/route.h"
#include "tessera/dtensor/detail/site.h"
#include "tessera/dtensor/detail/stages.h"
#include "tessera/dtensor/detail/tensor_state.h"

namespace tessera {
namespace {

constexpr std::string_view kName = "redistribute";

/// A replay on a mesh of another shape leaves the tensor as it lies.
const detail::BuiltIn<detail::StatedLayout> kRedistribute(
    {.name = kName,
     .gradient = detail::pass_gradient,
     .uses = detail::uses_nothing(),
     .composition = [](const detail::Tensors& x, const detail::StatedLayout& a) -> detail::Tensors {
       return {a.fits(x[0].mesh()) ? x[0].redistribute(x[0].mesh(), a.layout) : x[0]};
     }},
    {.role = detail::Role::redistribution});

/// Placements with the layout that they stand for.
struct Target {
  std::shared_ptr<const Placements> placements;
  Layout layout;
};

/// Working one out costs a tenth of a small collective, so the latest are kept.
Target target_for(const DTensor& x, const DeviceMesh& mesh, const Placements& placements) {
  struct Latest {
    std::array<Target, 8> targets;
    size_t made = 0;
  };
  Latest& latest = RankContext::current().state<Latest>();
  for (const Target& known : latest.targets) {
    if (known.placements && known.layout.shape() == x.shape() && *known.placements == placements &&
        known.layout.mesh_shape() == mesh.shape()) {
      return known;
    }
  }
  const Layout layout(x.shape(), mesh.shape(), placements, kName);
  return latest.targets[latest.made++ % latest.targets.size()] = {
             std::make_shared<const Placements>(placements), layout};
}

detail::Redistribution start_transfer(const DTensor& x, const DeviceMesh& mesh,
                                      const Layout& layout) {
  detail::check_layout(kName, layout, mesh, x.dtype());
  if (layout.shape() != x.shape()) {
    detail::fail("redistribute: the layout is for the shape {}, but the tensor has {}",
                 layout.shape(), x.shape());
  }
  return {kName, detail::find_route(x.mesh(), x.layout(), mesh, layout, x.dtype()), x};
}

/// Under a pipeline's schedule, only its executor takes a tensor to a stage. Undefined if `x`
/// stays.
DTensor on_stage_of(const DTensor& x, const DeviceMesh& target) {
  const detail::StageTag* from = detail::stage_of(x.mesh());
  const detail::StageTag* to = detail::stage_of(target);
  if (from == nullptr && to == nullptr) return {};
  const detail::Staging& staging = detail::Staging::current();
  staging.check_has_values(kName, x);
  return to != nullptr && to != from && staging.running ? detail::to_stage(x, target) : DTensor();
}

bool stands_in_for(const DeviceMesh& mesh, const DeviceMesh& real) {
  const detail::StageTag* tag = detail::stage_of(real);
  return tag != nullptr && tag->stand_in == mesh && real == real.root();
}

}  // namespace

struct PendingDTensor::State {
  State(const DTensor& x, const DeviceMesh& mesh, const Layout& layout)
      : transfer(start_transfer(x, mesh, layout)),
        result(detail::wrap(detail::state_of(x).shard, mesh, layout)) {}

  detail::Redistribution transfer;
  /// Has its history from the start, and its shard from the first wait.
  DTensor result;
  bool arrived = false;
};

PendingDTensor::PendingDTensor(const DTensor& source, const DeviceMesh& target,
                               const Layout& layout, std::shared_ptr<const Placements> given) {
  const DTensor staged = on_stage_of(source, target);
  const DTensor& x = staged.defined() ? staged : source;
  const DeviceMesh& mesh = stands_in_for(x.mesh(), target) ? x.mesh() : target;
  state_ = std::make_shared<State>(x, mesh, layout);
  const DTensor& result = state_->result;
  detail::state_of(result).given = std::move(given);
  detail::state_of(result).version = detail::state_of(x).version;
  if (mesh == x.mesh() && !state_->transfer.route().communicates) {
    detail::state_of(result).provenance = detail::state_of(x).provenance;
  }
  kRedistribute.adopt({x}, {layout}, result);
  if (const auto& site = detail::state_of(x).site) site->follow(x, result);
}

DTensor PendingDTensor::wait() {
  if (!state_->arrived) {
    Tensor& shard = detail::state_of(state_->result).shard;
    shard = state_->transfer.finish();
    state_->arrived = true;
    // A slice that stayed a view would keep the whole source alive.
    const detail::Route& route = state_->transfer.route();
    if (route.source != route.target) shard = shard.compact();
  }
  return state_->result;
}

bool PendingDTensor::done() { return state_->transfer.done(); }

PendingDTensor redistribute_async(const DTensor& x, const DeviceMesh& mesh,
                                  const Placements& placements) {
  Target target = target_for(x, mesh, placements);
  PendingDTensor pending(x, mesh, target.layout, std::move(target.placements));
  pending.state_->transfer.start_rest();
  return pending;
}

PendingDTensor redistribute_async(const DTensor& x, const Placements& placements) {
  return redistribute_async(x, x.mesh(), placements);
}

DTensor DTensor::redistribute(const Placements& placements) const {
  return redistribute(mesh(), placements);
}

DTensor DTensor::redistribute(const DeviceMesh& mesh, const Placements& placements) const {
  Target target = target_for(*this, mesh, placements);
  return PendingDTensor(*this, mesh, target.layout, std::move(target.placements)).wait();
}

DTensor DTensor::redistribute(const DeviceMesh& mesh, const Layout& layout) const {
  return PendingDTensor(*this, mesh, layout).wait();
}

RedistributionPlan plan_redistribution(const DTensor& x, const Placements& placements) {
  const Layout target = target_for(x, x.mesh(), placements).layout;
  detail::check_layout(kName, target, x.mesh(), x.dtype());
  return plan_redistribution(x.layout(), target, x.dtype(), x.mesh().links());
}

}  // namespace tessera
