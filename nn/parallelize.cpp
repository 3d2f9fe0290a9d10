#include "tessera/nn/parallelize.h"

#include "tessera/base/detail/format.h"

namespace tessera::nn {
namespace {

using detail::fail;

int dim_in_root(const DeviceMesh& mesh) {
  const DeviceMesh root = mesh.root();
  const auto named = std::find(root.names().begin(), root.names().end(), mesh.names()[0]);
  if (mesh.ndim() != 1 || named == root.names().end() || root[*named] != mesh) {
    fail("parallelize: {} must be one dim of its root, {}; pass a slice such as mesh[\"tp\"]", mesh,
         root);
  }
  return root.dim(*named);
}

}  // namespace

void parallelize(const Module& module, const DeviceMesh& mesh, const Plan& plan) {
  const int mesh_dim = dim_in_root(mesh);
  const DeviceMesh root = mesh.root();
  const std::vector<NamedParameter> parameters = module.named_parameters();
  for (const PlanEntry& entry : plan) {
    const bool by_columns = std::holds_alternative<ColumnWise>(entry.style);
    const Split split = std::visit([](const auto& style) { return style.split; }, entry.style);
    const std::string pattern = entry.pattern.empty() ? "*" : entry.pattern + ".*";
    bool used = false;
    for (const auto& [name, parameter, role] : parameters) {
      const std::optional<int> dim = by_columns ? role.output_dim : role.input_dim;
      if (!dim || !matches(pattern, name)) continue;
      parameter.place(name, root, mesh_dim, Shard(*dim, split));
      used = true;
    }
    if (!used) {
      fail(
          "parallelize: the pattern \"{}\" fits no Linear or Embedding; named_parameters() lists "
          "the names, such as \"{}\"",
          entry.pattern, parameters.empty() ? "" : parameters[parameters.size() / 2].name);
    }
  }
  for (const NamedParameter& named : parameters) named.parameter.place_by_default(root);
}

}  // namespace tessera::nn
