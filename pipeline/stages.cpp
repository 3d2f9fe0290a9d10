#include "tessera/pipeline/stages.h"

#include <map>
#include <set>

#include "tessera/base/detail/format.h"
#include "tessera/mesh/detail/stage_mesh.h"
#include "tessera/nn/detail/parameter_state.h"
#include "tessera/pipeline/detail/balance.h"

namespace tessera {

struct detail::StagePlacer {
  static void place(const nn::Layer& layer, const DeviceMesh& stage) { layer.stage_ = stage; }
};

namespace nn {
namespace {

using detail::fail;
using detail::ParameterState;
using NamedModules = std::vector<std::pair<std::string, const Module*>>;

/// A module's parts, so that a plan that names each need not try all pairs.
class PartFinder {
 public:
  explicit PartFinder(const Module& module)
      : all_(module.named_modules()), by_name_(all_.begin(), all_.end()) {}

  /// In the module's order.
  NamedModules fitting(std::string_view op, const std::string& pattern) const {
    if (const auto named = by_name_.find(pattern); named != by_name_.end()) return {*named};
    NamedModules found = all_;
    std::erase_if(found, [&](const auto& named) {
      return named.first.empty() || !matches(pattern, named.first);
    });
    if (found.empty()) {
      fail("{}: the pattern \"{}\" fits no module; named_modules() lists the names, such as \"{}\"",
           op, pattern, all_[all_.size() / 2].first);
    }
    return found;
  }

 private:
  NamedModules all_;
  std::map<std::string, const Module*> by_name_;
};

std::vector<int> ranks_of_stages(const DeviceMesh& mesh, size_t stages,
                                 const StageOptions& options) {
  std::vector<int> ranks = options.ranks;
  for (size_t stage = 0; options.ranks.empty() && stage < stages; ++stage) {
    ranks.push_back(static_cast<int>(stage) % mesh.size());
  }
  const std::set<int> used(ranks.begin(), ranks.end());
  if (ranks.size() != stages || std::ssize(used) != mesh.size() || *used.begin() != 0 ||
      *used.rbegin() != mesh.size() - 1) {
    fail(
        "place_stages: the plan has {} stages, for the ranks ({}) along \"{}\"; give each stage a "
        "rank from 0 to {}, and each rank a stage, which may have no modules",
        stages, detail::join(ranks), mesh.names()[0], mesh.size() - 1);
  }
  return ranks;
}

void check_can_move(const NamedParameter& named, const DeviceMesh& root, int dim, bool has_stage) {
  const Parameter& parameter = named.parameter;
  if (parameter.has_value()) {
    fail("place_stages: {} has its value already; apply the plan before initialize or load",
         named.name);
  }
  if (!has_stage) fail("place_stages: {} is in no stage; add its module to one", named.name);
  if (parameter.placements().empty()) return;
  detail::refuse_staged(named.name, *ParameterState::of(parameter));
  if (parameter.mesh() != root || !parameter.placements()[dim].is_replicate()) {
    fail(
        "place_stages: {} lies as {} on {}, but must be replicated along \"{}\" of {}; cut it "
        "along other dims",
        named.name, parameter.placements(), parameter.mesh(), root.names()[dim], root);
  }
}

}  // namespace

void place_stages(const Module& module, const DeviceMesh& mesh, const StagePlan& plan,
                  const StageOptions& options) {
  const int dim = detail::dim_in_root("place_stages", mesh);
  const DeviceMesh root = mesh.root();
  const std::vector<int> ranks = ranks_of_stages(mesh, plan.size(), options);
  const PartFinder parts(module);
  std::map<const Module*, std::set<int>> of_module;
  std::map<const ParameterState*, std::set<int>> of_parameter;
  for (int stage = 0; stage < std::ssize(plan); ++stage) {
    for (const std::string& pattern : plan[stage]) {
      for (const auto& [name, part] : parts.fitting("place_stages", pattern)) {
        for (const auto& inner : part->named_modules()) of_module[inner.second].insert(stage);
        for (const NamedParameter& named : part->named_parameters()) {
          of_parameter[ParameterState::of(named.parameter).get()].insert(stage);
        }
      }
    }
  }
  const std::vector<NamedParameter> parameters = module.distinct_parameters();
  for (const NamedParameter& named : parameters) {
    check_can_move(named, root, dim,
                   of_parameter.contains(ParameterState::of(named.parameter).get()));
  }

  std::map<std::set<int>, DeviceMesh> meshes;
  const auto mesh_of = [&](const std::set<int>& stages) -> const DeviceMesh& {
    if (meshes.contains(stages)) return meshes[stages];
    std::vector<detail::StagePlace> places;
    places.reserve(stages.size());
    for (const int stage : stages) places.push_back({stage, ranks[stage]});
    return meshes[stages] = detail::make_stage_mesh(root, dim, std::move(places));
  };
  for (const NamedParameter& named : parameters) {
    named.parameter.place_by_default(root);
    ParameterState& state = *ParameterState::of(named.parameter);
    state.mesh = mesh_of(of_parameter[&state]);
    if (state.mesh.ndim() < root.ndim()) state.placements.erase(state.placements.begin() + dim);
  }
  for (const auto& [part, stages] : of_module) {
    const auto* layer = dynamic_cast<const Layer*>(part);
    if (layer != nullptr && stages.size() == 1) detail::StagePlacer::place(*layer, mesh_of(stages));
  }
}

StagePlan balance_stages(const Module& module, const std::vector<std::string>& parts, int stages,
                         const DryRunReport& report) {
  const PartFinder finder(module);
  std::vector<std::string> names;
  std::map<std::string, size_t> position_of;
  for (const std::string& pattern : parts) {
    for (const auto& [name, part] : finder.fitting("balance_stages", pattern)) {
      if (position_of.emplace(name, names.size()).second) names.push_back(name);
    }
  }
  if (names.empty())
    fail("balance_stages: there are no parts; list the modules of the forward pass");
  std::vector<double> seconds(names.size());
  for (const auto& [path, work] : report.by_module) {
    std::string outer = path;
    while (!position_of.contains(outer) && outer.find('.') != std::string::npos)
      outer.erase(outer.rfind('.'));
    if (position_of.contains(outer)) {
      seconds[position_of[outer]] += work.seconds();
    } else if (path.empty()) {
      seconds.back() += work.seconds();
    }
  }
  StagePlan plan;
  auto next = names.begin();
  for (const int count : detail::balanced_counts(seconds, stages)) {
    plan.emplace_back(next, next + count);
    next += count;
  }
  return plan;
}

}  // namespace nn
}  // namespace tessera
