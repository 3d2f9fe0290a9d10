#include "tessera/nn/parallelize.h"

#include "tessera/base/detail/format.h"
#include "tessera/mesh/detail/common_mesh.h"
#include "tessera/nn/detail/parameter_state.h"

namespace tessera {

using detail::fail;

int detail::dim_in_root(std::string_view op, const DeviceMesh& mesh) {
  const DeviceMesh root = mesh.root();
  const auto named = std::find(root.names().begin(), root.names().end(), mesh.names()[0]);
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

/// Applies one entry of a plan, and says whether it fitted anything.
class Styling {
 public:
  Styling(const Module& module, const DeviceMesh& mesh, const std::string& pattern)
      : module_(module),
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

 private:
  bool cut(std::optional<int> ParameterRole::*side, const Split& split) const {
    const std::string members = pattern_.empty() ? "*" : pattern_ + ".*";
    bool used = false;
    for (const auto& [name, parameter, role] : module_.named_parameters()) {
      const std::optional<int> dim = role.*side;
      if (!dim || !matches(members, name)) continue;
      parameter.place(name, root_, mesh_dim_, Shard(*dim, split));
      used = true;
    }
    return used;
  }

  bool adapt(void (Layer::*add)(Layer::Adapter) const, const Placement& placement) const {
    const auto adapter = [root = root_, mesh_dim = mesh_dim_,
                          wanted = std::make_shared<Placement>(placement)](const DTensor& x) {
      const Layout target =
          with_placement(detail::lift(x.layout(), x.mesh(), root), mesh_dim, *wanted);
      return x.mesh() == root && target == x.layout() ? x : x.redistribute(root, target);
    };
    bool used = false;
    for (const auto& [name, part] : module_.named_modules()) {
      const auto* layer = dynamic_cast<const Layer*>(part);
      if (layer == nullptr || !matches(pattern_, name)) continue;
      (layer->*add)(adapter);
      used = true;
    }
    return used;
  }

  const Module& module_;
  DeviceMesh root_;
  int mesh_dim_;
  const std::string& pattern_;
};

}  // namespace

void parallelize(const Module& module, const DeviceMesh& mesh, const Plan& plan) {
  detail::dim_in_root(kName, mesh);
  const std::vector<NamedParameter> parameters = module.named_parameters();
  for (const PlanEntry& entry : plan) {
    if (std::visit(Styling(module, mesh, entry.pattern), entry.style)) continue;
    fail(
        "parallelize: the pattern \"{}\" fits no {}; named_parameters() lists the names, such as "
        "\"{}\"",
        entry.pattern, entry.style.index() < 2 ? "Linear or Embedding" : "Layer",
        parameters.empty() ? "" : parameters[parameters.size() / 2].name);
  }
  for (const NamedParameter& named : parameters) named.parameter.place_by_default(mesh.root());
}

}  // namespace nn
}  // namespace tessera
