#include "tessera/checkpoint/detail/replicas.h"

#include "tessera/base/detail/format.h"
#include "tessera/checkpoint/detail/agreement.h"
#include "tessera/checkpoint/detail/checksum.h"
#include "tessera/mesh/detail/common_mesh.h"

namespace tessera::detail {
namespace {

/// Replica i adds a hash of its bytes with i, and takes away one with the next replica's number.
/// So equal replicas cancel, and one sum over the world compares all groups of all meshes.
int64_t imbalance(const DTensor& x, WholeMeshes& meshes) {
  if (!x.mesh().is_member() || x.local().numel() == 0) return 0;
  const Replicas replicas(x, meshes);
  if (replicas.count == 1) return 0;
  const Tensor dense = x.local().to(Device::cpu).contiguous();
  const std::string_view bytes(reinterpret_cast<const char*>(dense.bytes()), dense.nbytes());
  // With the shard's position, differences in two shards cannot cancel each other.
  const uint64_t digest =
      hash_element(position_along(x.mesh().shape(), x.layout().cut_dims(), x.mesh().coordinate()),
                   std::hash<std::string_view>()(bytes));
  // 42 bits leave room for the sum over two million ranks.
  const auto term = [&](int64_t replica) {
    return static_cast<int64_t>(hash_element(replica % replicas.count, digest) >> 22);
  };
  return term(replicas.own) - term(replicas.own + 1);
}

[[noreturn]] void refuse_replicas(std::string_view op, const std::string& name, const DTensor& x) {
  WholeMeshes meshes;
  const Replicas replicas(x, meshes);
  std::vector<std::string> dims;
  for (const int dim : replicas.dims) {
    if (replicas.mesh.shape()[dim] > 1) dims.push_back(replicas.mesh.names()[dim]);
  }
  fail(
      "{}: the tensor '{}' differs between ranks that hold it as replicas, along [{}], so nothing "
      "was written. If the values are meant to differ, as those of pipeline stages are, give each "
      "a name and a mesh of its own ranks, or one tensor that is cut along that dim; if not, "
      "check_replicas shows where they part, and distribute_tensor makes them equal",
      op, name, join(dims));
}

}  // namespace

const DeviceMesh& WholeMeshes::of(const DeviceMesh& mesh) {
  const auto [known, is_new] = known_.try_emplace({mesh.hash(), mesh.root().hash()});
  if (is_new) known->second = with_other_slices(mesh);
  return known->second;
}

Replicas::Replicas(const DTensor& x, WholeMeshes& meshes) : mesh(meshes.of(x.mesh())) {
  const int added = mesh.ndim() - x.mesh().ndim();
  for (int dim = 0; dim < mesh.ndim(); ++dim) {
    if (dim < added || !x.layout().cut_dims().contains(dim - added)) dims.push_back(dim);
  }
  count = numel(pick(mesh.shape(), dims));
  if (mesh.is_member()) own = position_along(mesh.shape(), dims, mesh.coordinate());
}

void reduce_and_compare(const World& world, Entries& entries) {
  if (entries.tensors.empty()) return;
  for (auto& [name, entry] : entries.tensors) {
    DTensor& x = entry.tensor;
    if (!x.layout().pending().empty()) x = x.detach().redistribute(x.mesh(), x.layout().reduced());
  }
  std::vector<int64_t> sums;
  on_every_rank(world, [&] {
    WholeMeshes meshes;
    for (const auto& [name, entry] : entries.tensors) {
      sums.push_back(imbalance(entry.tensor, meshes));
    }
  });
  reduce_rows(world, sums);
  auto sum = sums.begin();
  for (const auto& named : entries.tensors) {
    if (*sum++ == 0) continue;
    on_every_rank(world, [&] { refuse_replicas(entries.op, named.first, named.second.tensor); });
  }
}

}  // namespace tessera::detail
