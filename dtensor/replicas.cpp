#include "tessera/dtensor/replicas.h"

#include <map>

#include "tessera/collectives/checks.h"
#include "tessera/collectives/detail/control.h"
#include "tessera/collectives/detail/rank_list.h"
#include "tessera/dtensor/detail/stages.h"
#include "tessera/dtensor/detail/tensor_state.h"

namespace tessera {
namespace {

std::string_view bytes_of(const Tensor& dense) {
  return {reinterpret_cast<const char*>(dense.bytes()), static_cast<size_t>(dense.nbytes())};
}

/// The members with the commonest digest; of equally many, those with the lowest member.
std::vector<int> majority(const std::vector<int64_t>& digests) {
  std::map<int64_t, std::vector<int>> camps;
  for (int member = 0; member < std::ssize(digests); ++member) {
    camps[digests[member]].push_back(member);
  }
  int64_t best = digests[0];
  for (const int64_t digest : digests) {
    if (camps[digest].size() > camps[best].size()) best = digest;
  }
  return camps[best];
}

Shape global_index(const DTensor& x, int64_t position) {
  const Selection held = x.local_indices();
  Shape index = detail::unravel(position, x.local().shape());
  for (int dim = 0; dim < index.size(); ++dim) {
    int64_t skipped = index[dim];
    for (const Run run : held[dim]) {
      if (skipped >= 0) index[dim] = run.begin + skipped;
      skipped -= run.size();
    }
  }
  return index;
}

/// Under a pipeline's schedule, the ranks of other stages are busy and cannot compare.
MeshDimSet dims_of_replicas(const DTensor& x) {
  const DeviceMesh& mesh = x.mesh();
  MeshDimSet dims =
      MeshDimSet::all(mesh.ndim()) - x.layout().cut_dims() - x.layout().pending().dims;
  const detail::Staging& staging = detail::Staging::current();
  if (!staging.running || !mesh.is_member()) return dims;
  for (const int dim : dims.list()) {
    const Communicator along = mesh.communicator(MeshDimSet::of(dim));
    const auto is_in_step = [&](int rank) { return staging.is_in_step[rank]; };
    if (!std::ranges::all_of(along.ranks(), is_in_step)) dims = dims - MeshDimSet::of(dim);
  }
  return dims;
}

}  // namespace

void check_replicas(const DTensor& x, std::string_view name) {
  if (!x.defined()) detail::fail("{}: the tensor is undefined", name);
  const DeviceMesh& mesh = x.mesh();
  const MeshDimSet copies = dims_of_replicas(x);
  if (detail::shard_device(mesh) == Device::meta || detail::group_size(mesh.shape(), copies) == 1) {
    return;
  }
  const Communicator group = mesh.communicator(copies);
  const Tensor own = x.local().to(Device::cpu).contiguous().reshape({x.local().numel()});
  const auto digest = static_cast<int64_t>(std::hash<std::string_view>()(bytes_of(own)));
  const std::vector<int64_t> digests = detail::gather_numbers("check_replicas", group, {digest});
  const std::vector<int> most = majority(digests);
  if (std::ssize(most) == group.size()) return;

  std::vector<int> strays;
  int first_stray = -1;
  for (int member = 0; member < group.size(); ++member) {
    if (digests[member] == digests[most[0]]) continue;
    if (strays.empty()) first_stray = member;
    strays.push_back(group.ranks()[member]);
  }
  const CheckMode unchecked({});
  const Tensor usual = group.broadcast(own, most[0]).wait();
  const Tensor stray = group.broadcast(own, first_stray).wait();
  const std::string_view bytes = bytes_of(usual);
  const int64_t position =
      (std::mismatch(bytes.begin(), bytes.end(), bytes_of(stray).begin()).first - bytes.begin()) /
      item_size(own.dtype());
  const auto value = [&](const Tensor& shard) {
    const Tensor element = shard.narrow(0, position, 1);
    if (is_complex(own.dtype()))
      return detail::text("({})", detail::join(element.view_as_real().to_vector<double>()));
    return is_floating(own.dtype()) ? detail::text("{}", element.item<double>())
                                    : detail::text("{}", element.item<int64_t>());
  };
  detail::fail(
      "{}: the replicas of {}{} have drifted apart on {}: element {} is {} on rank {}, and {} on "
      "rank {}; give all ranks the same values there, or mark them as Partial or Shard",
      name, x.dtype(), x.layout(), detail::name_ranks(strays), global_index(x, position),
      value(stray), strays[0], value(usual), group.ranks()[most[0]]);
}

void detail::watch_replicas(std::string_view op, const DTensor& x) {
  if (current_checks().replicas) check_replicas(x, op);
}

}  // namespace tessera
