#include "tessera/nn/fully_shard.h"

#include <unordered_map>
#include <unordered_set>

#include "tessera/base/detail/format.h"
#include "tessera/nn/detail/parameter_state.h"
#include "tessera/nn/detail/sharded_storage.h"

namespace tessera::nn {
namespace {

using detail::fail;
using detail::ParameterState;
using detail::ShardedStorage;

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

/// The parameters that can be cut, each once and in its unit.
std::vector<ShardedStorage> find_units(std::string_view op, const Module& module,
                                       const DeviceMesh& root, const FullyShardOptions& options) {
  std::vector<bool> used(options.units.size());
  std::unordered_map<std::string, int> unit_by_name;
  std::unordered_set<const ParameterState*> seen;
  std::vector<ShardedStorage> units;
  for (const NamedParameter& named : module.named_parameters()) {
    const Parameter& parameter = named.parameter;
    const ParameterState& state = *ParameterState::of(parameter);
    const std::string name = unit_of(named.name, options.units, used);
    parameter.place_by_default(root);
    if (!state.optimizer_dims.empty()) {
      fail("{}: shard_optimizer has cut {} already; call that once, after fully_shard", op,
           named.name);
    }
    if (!detail::can_shard(parameter) || !seen.insert(&state).second) continue;
    units.push_back({named, unit_by_name.try_emplace(name, unit_by_name.size()).first->second});
  }
  if (const auto unused = std::ranges::find(used, false); unused != used.end()) {
    fail(
        "{}: the pattern \"{}\" fits no module with parameters; named_parameters() lists the "
        "names",
        op, options.units[unused - used.begin()]);
  }
  return units;
}

}  // namespace

void fully_shard(const Module& module, const DeviceMesh& mesh, const FullyShardOptions& options) {
  detail::dim_in_root("fully_shard", mesh);
  std::vector<ShardedStorage> units = find_units("fully_shard", module, mesh.root(), options);
  for (ShardedStorage& storage : units) {
    storage.fully_sharded = mesh.names();
    if (!ParameterState::of(storage.named.parameter)->gatherer) continue;
    fail("fully_shard: {} is fully sharded already; call it once, on the whole model",
         storage.named.name);
  }
  if (mesh.size() > 1) detail::store_sharded(units, mesh.root());
}

void shard_optimizer(const Module& module, const DeviceMesh& mesh,
                     const FullyShardOptions& options) {
  const DeviceMesh root = mesh.root();
  std::vector<std::string> dims;
  for (const std::string& name : mesh.names()) {
    detail::dim_in_root("shard_optimizer", mesh[name]);
    if (mesh.size(name) > 1) dims.push_back(name);
  }
  std::vector<ShardedStorage> units = find_units("shard_optimizer", module, root, options);
  for (ShardedStorage& storage : units) {
    const NamedParameter& named = storage.named;
    for (const std::string& name : dims) {
      const bool is_cut = named.parameter.mesh() == root &&
                          !named.parameter.placements()[root.dim(name)].is_replicate();
      // The dim that deals out experts holds replicas of all else.
      if (is_cut && named.role.expert_dim) continue;
      if (is_cut) {
        fail("shard_optimizer: {} is cut along \"{}\" already; give the dims that hold replicas",
             named.name, name);
      }
      storage.optimizer_sharded.push_back(name);
    }
  }
  detail::store_sharded(units, root);
}

}  // namespace tessera::nn
