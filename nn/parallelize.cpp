#include "tessera/nn/parallelize.h"

#include <map>

#include "tessera/base/detail/format.h"
#include "tessera/mesh/detail/common_mesh.h"
#include "tessera/mesh/detail/stage_mesh.h"
#include "tessera/nn/detail/parameter_state.h"

namespace tessera {

using detail::fail;

int detail::dim_in_root(std::string_view op, const DeviceMesh& mesh) {
  const DeviceMesh root = mesh.root();
  const auto named = std::ranges::find(root.names(), mesh.names()[0]);
  if (mesh.ndim() != 1 || named == root.names().end() || root[*named] != mesh) {
    fail("{}: {} must be one dim of its root, {}; pass a slice such as mesh[\"tp\"]", op, mesh,
         root);
  }
  return root.dim(*named);
}

namespace nn {
namespace {

constexpr std::string_view kName = "parallelize";

/// `layout` with another placement along one mesh dim.
Layout with_placement(const Layout& layout, int mesh_dim, const Placement& placement) {
  const MeshDimSet own = MeshDimSet::of(mesh_dim);
  const Shard* shard = placement.shard();
  const int cut = shard ? detail::wrap_dim(kName, shard->dim, layout.ndim()) : -1;
  const bool plain = shard && *shard == Shard(shard->dim);
  if (plain && layout.cut_dims(cut).contains(mesh_dim)) return layout;
  std::vector<detail::DimLayout> dims;
  for (const detail::DimLayout& dim : layout.dims()) {
    dims.push_back(dim.keeping(dim.mesh_dims() - own));
  }
  if (plain) dims[cut] = dims[cut].cut_by(layout.mesh_shape(), mesh_dim);
  Layout changed(layout.mesh_shape(), std::move(dims),
                 {layout.pending().dims - own, layout.pending().op});
  if (plain || placement.is_replicate()) return changed;
  Placements placements = changed.placements();
  placements[mesh_dim] = placement;
  return {layout.shape(), layout.mesh_shape(), placements, kName};
}

/// Parameters or modules by name, so that a plan with an entry for each need not try all pairs.
template <class Member>
class NameIndex {
 public:
  NameIndex(std::vector<Member> members, std::string Member::*name) : members_(std::move(members)) {
    for (const Member& member : members_) by_name_.emplace(member.*name, &member);
  }
  NameIndex(const NameIndex&) = delete;

  /// In the module's order.
  std::vector<const Member*> fitting(std::string_view pattern) const {
    const std::string_view start = pattern.substr(0, pattern.find('*'));
    std::vector<const Member*> found;
    for (auto at = by_name_.lower_bound(start);
         at != by_name_.end() && at->first.starts_with(start); ++at) {
      if (matches(pattern, at->first)) found.push_back(at->second);
    }
    std::ranges::sort(found);
    return found;
  }

 private:
  std::vector<Member> members_;
  std::multimap<std::string_view, const Member*> by_name_;
};

using NamedModule = std::pair<std::string, const Module*>;

struct Members {
  NameIndex<NamedParameter> parameters;
  NameIndex<NamedModule> modules;
};

/// Applies one entry of a plan, and says whether it fitted anything.
class Styling {
 public:
  Styling(const Members& members, const DeviceMesh& mesh, const std::string& pattern)
      : members_(members),
        root_(mesh.root()),
        mesh_dim_(detail::dim_in_root(kName, mesh)),
        pattern_(pattern) {}

  bool operator()(const ColumnWise& style) const {
    return cut(&ParameterRole::output_dim, style.split);
  }
  bool operator()(const RowWise& style) const {
    return cut(&ParameterRole::input_dim, style.split);
  }
  bool operator()(const Input& style) const { return adapt(&Layer::adapt_input, style.placement); }
  bool operator()(const Output& style) const {
    return adapt(&Layer::adapt_output, style.placement);
  }
  bool operator()(const SequenceParallel& style) const {
    return (*this)(Input{Shard(style.dim)}) && (*this)(Output{Replicate()});
  }

  bool operator()(const ExpertParallel& style) const {
    return cut_experts(
        [&](const ParameterRole& role) { return Shard(*role.expert_dim, style.split); });
  }
  bool operator()(const ExpertTensorParallel& style) const {
    return cut_experts([&](const ParameterRole& role) -> Placement {
      if (!role.hidden_dim) return Replicate();
      return Shard(*role.hidden_dim, style.split).of_factor(role.hidden_segments, 1);
    });
  }

 private:
  /// The names of experts' weights may have several parts, so this asks the modules themselves.
  bool cut_experts(const std::function<Placement(const ParameterRole&)>& shard_for) const {
    bool used = false;
    for (const NamedModule* module : members_.modules.fitting(pattern_)) {
      for (const NamedParameter& named : module->second->named_parameters()) {
        if (!named.role.expert_dim) continue;
        const std::string name = module->first + (module->first.empty() ? "" : ".") + named.name;
        const Placement placement = shard_for(named.role);
        if (!placement.is_replicate()) named.parameter.place(name, root_, mesh_dim_, placement);
        used = used || !placement.is_replicate();
      }
    }
    return used;
  }

  bool cut(std::optional<int> ParameterRole::*side, const Split& split) const {
    const std::string inside = pattern_.empty() ? "*" : pattern_ + ".*";
    bool used = false;
    for (const NamedParameter* named : members_.parameters.fitting(inside)) {
      const std::optional<int> dim = named->role.*side;
      if (!dim) continue;
      named->parameter.place(named->name, root_, mesh_dim_, Shard(*dim, split));
      used = true;
    }
    return used;
  }

  bool adapt(void (Layer::*add)(Layer::Adapter) const, const Placement& placement) const {
    const auto adapter = [whole = root_, name = root_.names()[mesh_dim_],
                          wanted = std::make_shared<Placement>(placement)](const DTensor& x) {
      const detail::StageTag* stage = detail::stage_of(x.mesh());
      const DeviceMesh root = stage && stage->whole == whole ? x.mesh().root() : whole;
      const Layout target =
          with_placement(detail::lift(x.layout(), x.mesh(), root), root.dim(name), *wanted);
      return x.mesh() == root && target == x.layout() ? x : x.redistribute(root, target);
    };
    bool used = false;
    for (const NamedModule* named : members_.modules.fitting(pattern_)) {
      const auto* layer = dynamic_cast<const Layer*>(named->second);
      if (layer == nullptr) continue;
      (layer->*add)(adapter);
      used = true;
    }
    return used;
  }

  const Members& members_;
  DeviceMesh root_;
  int mesh_dim_;
  const std::string& pattern_;
};

std::string_view kinds_for(const PlanEntry& entry) {
  const auto is = [&]<class... Style>() {
    return (std::holds_alternative<Style>(entry.style) || ...);
  };
  if (is.operator()<ColumnWise, RowWise>()) return "Linear or Embedding";
  return is.operator()<ExpertParallel, ExpertTensorParallel>() ? "module with experts" : "Layer";
}

}  // namespace

void parallelize(const Module& module, const DeviceMesh& mesh, const Plan& plan) {
  detail::dim_in_root(kName, mesh);
  const std::vector<NamedParameter> parameters = module.named_parameters();
  const Members members{{parameters, &NamedParameter::name},
                        {module.named_modules(), &NamedModule::first}};
  for (const PlanEntry& entry : plan) {
    if (std::visit(Styling(members, mesh, entry.pattern), entry.style)) continue;
    fail(
        "parallelize: the pattern \"{}\" fits no {}; named_parameters() lists the names, such as "
        "\"{}\"",
        entry.pattern, kinds_for(entry),
        parameters.empty() ? "" : parameters[parameters.size() / 2].name);
  }
  for (const NamedParameter& named : parameters) named.parameter.place_by_default(mesh.root());
}

}  // namespace nn
}  // namespace tessera
