#include "tessera/nn/fully_shard.h"

#include <unordered_map>
#include <unordered_set>

#include "tessera/base/detail/format.h"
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

}  // namespace

void fully_shard(const Module& module, const DeviceMesh& mesh, const FullyShardOptions& options) {
  const int mesh_dim = detail::dim_in_root("fully_shard", mesh);
  const DeviceMesh root = mesh.root();
  std::vector<bool> used(options.units.size());
  std::vector<std::vector<Parameter>> units;
  std::unordered_map<std::string, size_t> unit_by_name;
  std::unordered_set<const ParameterState*> seen;
  std::vector<NamedParameter> sharded;
  for (const NamedParameter& named : module.named_parameters()) {
    const Parameter& parameter = named.parameter;
    const std::string name = unit_of(named.name, options.units, used);
    parameter.place_by_default(root);
    if (ParameterState::of(parameter)->gatherer) {
      fail("fully_shard: {} is fully sharded already; call it once, on the whole model",
           named.name);
    }
    if (parameter.shape().empty() || numel(parameter.shape()) == 0 || !parameter.is_trainable() ||
        !seen.insert(ParameterState::of(parameter).get()).second) {
      continue;
    }
    sharded.push_back(named);
    const auto [unit, is_new] = unit_by_name.try_emplace(name, units.size());
    if (is_new) units.emplace_back();
    units[unit->second].push_back(parameter);
  }
  if (const auto unused = std::ranges::find(used, false); unused != used.end()) {
    fail(
        "fully_shard: the pattern \"{}\" fits no module with parameters; named_parameters() lists "
        "the names",
        options.units[unused - used.begin()]);
  }
  if (mesh.size() == 1) return;

  // It cuts last, inside the pieces of tensor parallelism, so that gathering gives those back.
  for (const NamedParameter& named : sharded) {
    const Placements& placed = named.parameter.placements();
    const auto cuts_rows = [](const Placement& other) {
      return other.shard() && other.shard()->dim == 0;
    };
    named.parameter.place(named.name, root, mesh_dim,
                          Shard(0).with_order(std::ranges::any_of(placed, cuts_rows) ? 1 : 0));
  }
  const auto gatherer = std::make_shared<detail::Gatherer>(root, mesh_dim);
  for (const std::vector<Parameter>& members : units) gatherer->add_unit(members);
}

}  // namespace tessera::nn
