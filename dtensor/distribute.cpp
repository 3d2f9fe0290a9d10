#include "tessera/dtensor/distribute.h"

#include "tessera/base/detail/format.h"
#include "tessera/dtensor/detail/route.h"
#include "tessera/dtensor/detail/tensor_state.h"
#include "tessera/dtensor/detail/tensor_types.h"
#include "tessera/dtensor/replicas.h"

namespace tessera {
namespace {

using detail::fail;

constexpr std::string_view kName = "distribute_tensor";

DTensor cut_own_copy(const Tensor& whole, const DeviceMesh& mesh, const Placements& placements) {
  if (!whole.defined()) {
    fail(
        "{}: rank {} passes an undefined tensor; with from_own_copy, or outside the mesh, each "
        "rank needs its own",
        kName, mesh.world().rank());
  }
  const Layout layout(whole.shape(), mesh.shape(), placements, kName);
  detail::check_layout(kName, layout, mesh, whole.dtype());
  // On meta, the whole would count as the device's, where it takes only the shard.
  if (detail::shard_device(mesh) == Device::meta) {
    const Tensor shard =
        Tensor::empty(detail::shard_shape(mesh, layout), whole.dtype(), Device::meta);
    return detail::reporting(placements, detail::wrap(shard, mesh, layout));
  }
  const DTensor replica = detail::wrap(whole.to(detail::shard_device(mesh)), mesh,
                                       Layout::replicated(whole.shape(), mesh.shape()));
  detail::watch_replicas(kName, replica);
  return replica.redistribute(placements);
}

/// The source's type, which all members that pass a tensor must share.
detail::TensorType agreed_type(const Tensor& whole, const DeviceMesh& mesh, int source) {
  const std::vector<detail::TensorType> types =
      detail::gather_types(kName, mesh.communicator(), whole);
  const detail::TensorType& type = types[detail::ravel(mesh.coordinate_of(source), mesh.shape())];
  if (!type.defined && mesh.world().is_dry_run() && mesh.world().rank() != source) {
    fail("{}: a dry run of rank {} cannot know what rank {} passes; pass a tensor of that shape",
         kName, mesh.world().rank(), source);
  }
  if (!type.defined) fail("{}: the source, rank {}, passes an undefined tensor", kName, source);
  for (int i = 0; i < mesh.size(); ++i) {
    if (types[i].defined && (types[i].dtype != type.dtype || types[i].shape != type.shape)) {
      fail(
          "{}: the source, rank {}, passes {}{}, but rank {} passes {}{}; pass the same or an "
          "undefined tensor",
          kName, source, type.dtype, type.shape, mesh.ranks()[i], types[i].dtype, types[i].shape);
    }
  }
  return type;
}

}  // namespace

DTensor distribute_tensor(const Tensor& whole, const DeviceMesh& mesh, const Placements& placements,
                          const DistributeOptions& options) {
  const int source = options.source.value_or(mesh.ranks()[0]);
  if (options.from_own_copy && options.source) {
    fail("{}: give either a source or from_own_copy", kName);
  }
  if (std::ranges::find(mesh.ranks(), source) == mesh.ranks().end()) {
    fail("{}: the source, rank {}, is not in {}", kName, source, mesh);
  }
  if (options.from_own_copy || !mesh.is_member()) return cut_own_copy(whole, mesh, placements);

  const detail::TensorType type = agreed_type(whole, mesh, source);
  const Layout layout(type.shape, mesh.shape(), placements, kName);
  detail::check_layout(kName, layout, mesh, type.dtype);
  // Both are roots of their own, so that each slice of a larger mesh has its own source.
  const DeviceMesh from(mesh.world(), {1}, {.ranks = {source}, .device = mesh.device()});
  const DeviceMesh to(mesh.world(), mesh.shape(), {.ranks = mesh.ranks(), .device = mesh.device()});
  const Tensor data = from.is_member() ? whole.to(mesh.device())
                                       : Tensor::empty(type.shape, type.dtype, Device::meta);
  const DTensor spread = detail::moved(
      kName, detail::wrap(data, from, Layout::replicated(type.shape, {1})), to, layout);
  return detail::reporting(placements, detail::wrap(spread.local().compact(), mesh, layout));
}

LocalTensor shards_of(const DTensor& x) {
  const DeviceMesh& mesh = x.mesh();
  std::vector<Shape> shapes;
  Communicator::Rows counts;
  for (int i = 0; i < mesh.size(); ++i) {
    shapes.push_back(x.layout().local_shape(detail::unravel(i, mesh.shape())));
    counts.push_back(numel(shapes.back()));
  }
  const Tensor all =
      mesh.communicator().all_gather(x.local().reshape({x.local().numel()}), counts).wait();
  std::vector<Tensor> shards;
  int64_t first = 0;
  for (int i = 0; i < mesh.size(); first += counts[i++]) {
    shards.push_back(all.narrow(0, first, counts[i]).reshape(shapes[i]));
  }
  return LocalTensor(std::move(shards));
}

}  // namespace tessera
