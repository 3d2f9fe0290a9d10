#include "tessera/search/plan.h"

#include <set>

#include "tessera/base/detail/format.h"
#include "tessera/mesh/detail/mesh_dims.h"
#include "tessera/nn/detail/parameter_state.h"
#include "tessera/nn/detail/sharded_storage.h"
#include "tessera/search/detail/plan_steering.h"

namespace tessera {

Shape detail::PlanData::mesh_shape() const {
  Shape shape;
  for (const MeshDim& dim : mesh) shape.push_back(dim.size);
  return shape;
}

std::string detail::PlanData::mesh_text() const {
  std::vector<std::string> dims;
  dims.reserve(mesh.size());
  for (const MeshDim& dim : mesh) dims.push_back(text("{}={}", dim.name, dim.size));
  return join(dims, ",");
}

std::vector<std::string> detail::PlanData::names_of(MeshDimSet dims) const {
  std::vector<std::string> names;
  for (const int dim : dims.list()) names.push_back(mesh[dim].name);
  return names;
}

namespace search {
namespace {

using namespace detail;

void check_mesh(const PlanData& plan, const DeviceMesh& mesh) {
  const auto is_there = [&](const MeshDim& dim) {
    return detail::has_dim(mesh, dim.name) && mesh.size(dim.name) == dim.size;
  };
  if (std::ranges::all_of(plan.mesh, is_there)) return;
  fail("{}: it is for the mesh {}, not for {}; make that mesh, or search again", plan.source,
       plan.mesh_text(), mesh);
}

void check_parameters(const PlanData& plan, const ModelOutline& outline) {
  for (const ModelOutline::Parameter& named : outline.parameters) {
    const auto planned = plan.parameters.find(named.name);
    if (planned == plan.parameters.end()) {
      fail("{}: it lacks the model's parameter \"{}\"; search again for this model", plan.source,
           named.name);
    }
    if (planned->second.shape != named.parameter.shape()) {
      fail("{}: it has \"{}\" as {}, but the model as {}; search again for this model", plan.source,
           named.name, planned->second.shape, named.parameter.shape());
    }
    if (!named.parameter.placements().empty()) {
      fail("{}: \"{}\" is placed already; apply one plan, before initialize or load", plan.source,
           named.name);
    }
    const bool is_sharded =
        !(planned->second.fully_sharded | planned->second.optimizer_sharded).empty();
    if (is_sharded && (!can_shard(named.parameter) || named.parameter.is_quantized())) {
      fail("{}: \"{}\" has no rows, or is a buffer or quantised, and cannot be stored sharded",
           plan.source, named.name);
    }
  }
}

/// Refuses a name in the plan that the model does not have.
void check_names(const PlanData& plan, const ModelOutline& outline) {
  std::set<std::string_view> known;
  const auto require = [&](std::string_view kind, std::string_view name) {
    if (known.contains(name)) return;
    fail("{}: the model has no {} \"{}\"; it has such as \"{}\"", plan.source, kind, name,
         known.empty() ? "" : *known.rbegin());
  };
  for (const ModelOutline::Parameter& named : outline.parameters) known.insert(named.name);
  for (const auto& [name, parameter] : plan.parameters) require("parameter", name);
  for (const auto& [name, placements] : plan.inputs) known.insert(name);
  for (const auto& [name, entries] : plan.activations)
    require("parameter or input", std::string_view(name).substr(0, name.rfind('/')));
  known.clear();
  for (const ModelOutline::Block& block : outline.blocks) known.insert(block.name);
  for (const auto& [name, recomputation] : plan.recomputed) require("block", name);
}

}  // namespace

void Plan::apply(const nn::Module& model, const DeviceMesh& mesh) const {
  const PlanData& plan = *data_;
  const ModelOutline outline(model);
  check_mesh(plan, mesh);
  check_parameters(plan, outline);
  check_names(plan, outline);
  const auto steering = std::make_shared<PlanSteering>(*this, outline, mesh);
  std::vector<ShardedStorage> storage;
  for (const ModelOutline::Parameter& named : outline.parameters) {
    const PlanData::Parameter& planned = plan.parameters.at(named.name);
    ParameterState& state = *ParameterState::of(named.parameter);
    state.mesh = mesh;
    state.placements = *steering->placements_on(mesh, planned.placements);
    storage.push_back({named, named.block, plan.names_of(planned.fully_sharded),
                       plan.names_of(planned.optimizer_sharded)});
  }
  store_sharded(storage, mesh);
  steering->attach(model, outline);
}

std::vector<MeshDim> Plan::mesh_dims() const { return data_->mesh; }

double Plan::step_seconds() const { return data_->step_seconds; }

int64_t Plan::peak_bytes() const { return data_->peak_bytes; }

DTensor input(const nn::Module& model, std::string_view name, const Tensor& whole) {
  if (!has_plan(model)) {
    fail("input: the model has no plan that places \"{}\"; apply one to it, the whole model, first",
         name);
  }
  return Steering::of(model)->input(name, whole);
}

bool has_plan(const nn::Module& model) { return Steering::of(model) != nullptr; }

}  // namespace search
}  // namespace tessera
