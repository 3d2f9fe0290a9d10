#include "tessera/nn/fully_shard.h"

#include <map>
#include <unordered_map>
#include <unordered_set>

#include "tessera/base/detail/format.h"
#include "tessera/base/detail/scoped.h"
#include "tessera/nn/detail/gatherer.h"

namespace tessera::nn {
namespace {

using detail::fail;
using detail::ParameterState;

/// The module whose unit the parameter `name` is in: the innermost that fits a pattern, or its own.
std::string unit_of(const std::string& name, const std::vector<std::string>& patterns,
                    std::vector<bool>& used) {
  const size_t last = name.rfind('.');
  for (size_t dot = last; dot != std::string::npos && dot > 0; dot = name.rfind('.', dot - 1)) {
    for (size_t i = 0; i < patterns.size(); ++i) {
      if (!matches(patterns[i], std::string_view(name).substr(0, dot))) continue;
      used[i] = true;
      return name.substr(0, dot);
    }
  }
  return last == std::string::npos ? "" : name.substr(0, last);
}

/// The parameters that can be cut, each once.
struct Units {
  std::vector<NamedParameter> parameters;
  std::vector<std::vector<Parameter>> members;
};

Units find_units(std::string_view op, const Module& module, const DeviceMesh& root,
                 const FullyShardOptions& options) {
  std::vector<bool> used(options.units.size());
  std::unordered_map<std::string, size_t> unit_by_name;
  std::unordered_set<const ParameterState*> seen;
  Units units;
  for (const NamedParameter& named : module.named_parameters()) {
    const Parameter& parameter = named.parameter;
    const ParameterState& state = *ParameterState::of(parameter);
    const std::string name = unit_of(named.name, options.units, used);
    parameter.place_by_default(root);
    if (!state.optimizer_dims.empty()) {
      fail("{}: shard_optimizer has cut {} already; call that once, after fully_shard", op,
           named.name);
    }
    if (parameter.shape().empty() || numel(parameter.shape()) == 0 || !parameter.is_trainable() ||
        !seen.insert(&state).second) {
      continue;
    }
    units.parameters.push_back(named);
    const auto [unit, is_new] = unit_by_name.try_emplace(name, units.members.size());
    if (is_new) units.members.emplace_back();
    units.members[unit->second].push_back(parameter);
  }
  if (const auto unused = std::ranges::find(used, false); unused != used.end()) {
    fail(
        "{}: the pattern \"{}\" fits no module with parameters; named_parameters() lists the "
        "names",
        op, options.units[unused - used.begin()]);
  }
  return units;
}

/// It cuts last, inside the pieces of tensor parallelism, so that gathering gives those back. A
/// rank may have fewer experts than it has replicas, so the rows of each expert are cut.
void cut_rows(const NamedParameter& named, const DeviceMesh& root, int mesh_dim) {
  Shard rows(named.role.expert_dim == 0 && named.parameter.shape().size() > 1 ? 1 : 0);
  for (const Placement& placement : named.parameter.placements()) {
    const Shard* other = placement.shard();
    if (other == nullptr || other->dim != rows.dim) continue;
    rows.order = std::max(rows.order, other->order + 1);
    if (named.role.expert_dim) rows = rows.of_factor(other->outer, other->inner);
  }
  // A gatherer forbids further cuts, except for these.
  const detail::Scoped<std::shared_ptr<detail::Gatherer>> unlocked(
      ParameterState::of(named.parameter)->gatherer, nullptr);
  named.parameter.place(named.name, root, mesh_dim, rows);
}

}  // namespace

void fully_shard(const Module& module, const DeviceMesh& mesh, const FullyShardOptions& options) {
  const int mesh_dim = detail::dim_in_root("fully_shard", mesh);
  const Units units = find_units("fully_shard", module, mesh.root(), options);
  for (const NamedParameter& named : units.parameters) {
    if (!ParameterState::of(named.parameter)->gatherer) continue;
    fail("fully_shard: {} is fully sharded already; call it once, on the whole model", named.name);
  }
  if (mesh.size() == 1) return;
  for (const NamedParameter& named : units.parameters) cut_rows(named, mesh.root(), mesh_dim);
  const auto gatherer = std::make_shared<detail::Gatherer>(mesh.names(), false);
  for (const std::vector<Parameter>& members : units.members) gatherer->add_unit(members);
}

void shard_optimizer(const Module& module, const DeviceMesh& mesh,
                     const FullyShardOptions& options) {
  const DeviceMesh root = mesh.root();
  std::vector<std::string> dims;
  for (const std::string& name : mesh.names()) {
    detail::dim_in_root("shard_optimizer", mesh[name]);
    if (mesh.size(name) > 1) dims.push_back(name);
  }
  const Units units = find_units("shard_optimizer", module, root, options);
  for (const NamedParameter& named : units.parameters) {
    std::vector<std::string> own_dims;
    for (const std::string& name : dims) {
      const bool is_cut = named.parameter.mesh() == root &&
                          !named.parameter.placements()[root.dim(name)].is_replicate();
      // The dim that deals out experts holds replicas of all else.
      if (is_cut && named.role.expert_dim) continue;
      if (is_cut) {
        fail("shard_optimizer: {} is cut along \"{}\" already; give the dims that hold replicas",
             named.name, name);
      }
      cut_rows(named, root, root.dim(name));
      own_dims.push_back(name);
    }
    ParameterState::of(named.parameter)->optimizer_dims = own_dims;
  }
  using Key = std::vector<std::string>;
  std::map<Key, std::shared_ptr<detail::Gatherer>> gatherers;
  for (const std::vector<Parameter>& members : units.members) {
    std::map<Key, std::vector<Parameter>> by_dims;
    for (const Parameter& member : members) {
      const ParameterState& state = *ParameterState::of(member);
      if (!state.gatherer && !state.optimizer_dims.empty())
        by_dims[state.optimizer_dims].push_back(member);
    }
    for (const auto& [own_dims, alike] : by_dims) {
      std::shared_ptr<detail::Gatherer>& gatherer = gatherers[own_dims];
      if (!gatherer) gatherer = std::make_shared<detail::Gatherer>(own_dims, true);
      gatherer->add_unit(alike);
    }
  }
}

}  // namespace tessera::nn
