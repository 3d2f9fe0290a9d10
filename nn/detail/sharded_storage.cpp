#include "tessera/nn/detail/sharded_storage.h"

#include <map>

#include "tessera/base/detail/scoped.h"
#include "tessera/nn/detail/gatherer.h"

namespace tessera::detail {

bool can_shard(const nn::Parameter& parameter) {
  return !parameter.shape().empty() && numel(parameter.shape()) > 0 && parameter.is_trainable();
}

// It cuts last, inside the pieces of tensor parallelism, so that gathering gives those back. A rank
// may have fewer experts than it has replicas, so the rows of each expert are cut.
Shard cut_of_rows(const nn::NamedParameter& named, const Placements& placements) {
  Shard rows(named.role.expert_dim == 0 && named.parameter.shape().size() > 1 ? 1 : 0);
  for (const Placement& placement : placements) {
    const Shard* other = placement.shard();
    if (other == nullptr || other->dim != rows.dim) continue;
    rows.order = std::max(rows.order, other->order + 1);
    rows = rows.of_factor(other->outer, other->inner);
  }
  return rows;
}

void store_sharded(const std::vector<ShardedStorage>& parameters, const DeviceMesh& mesh) {
  // By the dims to gather along, whether the weights then stay whole, and the unit.
  using Kind = std::pair<std::vector<std::string>, bool>;
  std::map<Kind, std::map<int, std::vector<nn::Parameter>>> units;
  for (const auto& [named, unit, fully_sharded, optimizer_sharded] : parameters) {
    ParameterState& state = *ParameterState::of(named.parameter);
    const bool stays_whole = fully_sharded.empty();
    if (stays_whole && optimizer_sharded.empty()) continue;
    if (!state.gatherer)
      units[{stays_whole ? optimizer_sharded : fully_sharded, stays_whole}][unit].push_back(
          named.parameter);
    // A gatherer forbids further cuts, except for these.
    const Scoped<std::shared_ptr<Gatherer>> unlocked(state.gatherer, nullptr);
    for (const std::vector<std::string>* names : {&fully_sharded, &optimizer_sharded}) {
      for (const std::string& name : *names)
        named.parameter.place(named.name, mesh, mesh.dim(name),
                              cut_of_rows(named, state.placements));
    }
    state.optimizer_dims = optimizer_sharded;
  }
  for (const auto& [kind, by_number] : units) {
    const auto gatherer = std::make_shared<Gatherer>(kind.first, kind.second);
    for (const auto& [number, members] : by_number) gatherer->add_unit(members);
  }
}

}  // namespace tessera::detail
