#include "tessera/mesh/device_mesh.h"

#include <algorithm>
#include <numeric>

#include "tessera/collectives/detail/backend.h"
#include "tessera/collectives/detail/rank_list.h"
#include "tessera/collectives/detail/trial_world.h"
#include "tessera/mesh/detail/mesh_state.h"

namespace tessera {

using detail::fail;
using detail::grid_of;
using detail::MeshState;

DeviceMesh::DeviceMesh(const World& world, const std::vector<MeshDim>& dims,
                       const MeshOptions& options) {
  std::vector<int> ranks = options.ranks;
  if (ranks.empty()) {
    ranks.resize(world.size());
    std::iota(ranks.begin(), ranks.end(), 0);
  }
  detail::check_ranks("DeviceMesh", ranks, world.size());
  auto [names, shape] = detail::resolve_dims("DeviceMesh", dims, std::ssize(ranks));
  *this = MeshState::make_root(world, std::move(names), shape, std::move(ranks),
                               world.is_dry_run() ? Device::meta : options.device);
}

const World& DeviceMesh::world() const { return MeshState::of(*this).world; }

Device DeviceMesh::device() const { return grid_of(*this).device; }

const Shape& DeviceMesh::shape() const { return grid_of(*this).shape; }

const std::vector<std::string>& DeviceMesh::names() const { return MeshState::of(*this).names; }

int DeviceMesh::dim(std::string_view name) const {
  const auto found = std::ranges::find(names(), name);
  if (found == names().end()) fail("DeviceMesh: {} has no dim \"{}\"", *this, name);
  return static_cast<int>(found - names().begin());
}

const std::vector<int>& DeviceMesh::ranks() const { return grid_of(*this).ranks; }

bool DeviceMesh::is_member() const { return grid_of(*this).is_member; }

const Coordinate& DeviceMesh::coordinate() const {
  if (!is_member()) {
    fail("DeviceMesh: rank {} is not in {}; ask is_member() first", world().rank(), *this);
  }
  return grid_of(*this).at;
}

Coordinate DeviceMesh::coordinate_of(int rank) const {
  const auto found = std::ranges::find(ranks(), rank);
  if (found == ranks().end()) fail("DeviceMesh: rank {} is not in {}", rank, *this);
  return detail::unravel(found - ranks().begin(), shape());
}

int DeviceMesh::rank_at(const Coordinate& at) const {
  bool inside = at.size() == ndim();
  for (int dim = 0; inside && dim < ndim(); ++dim) inside = at[dim] >= 0 && at[dim] < shape()[dim];
  if (!inside) fail("DeviceMesh: the coordinate {} is not in {}", at, *this);
  return ranks()[detail::ravel(at, shape())];
}

DeviceMesh DeviceMesh::root() const {
  DeviceMesh mesh = *this;
  if (MeshState::of(*this).root) mesh.state_ = state_->root;
  return mesh;
}

DeviceMesh DeviceMesh::local() const {
  return MeshState::make_root(world(), {"local"}, {1}, {world().rank()}, device());
}

Communicator DeviceMesh::communicator(MeshDimSet dims) const {
  detail::refuse_outside_trial("a collective", world());
  auto& known = grid_of(*this).communicators;
  auto found = known.find(dims.bits());
  if (found == known.end()) {
    if (!MeshDimSet::all(ndim()).contains(dims)) {
      fail("DeviceMesh: {} does not have all of the dims {}", *this, dims.list());
    }
    std::vector<int> members;
    detail::for_each_along(shape(), dims, coordinate(),
                           [&](const Coordinate& at) { members.push_back(rank_at(at)); });
    found = known.emplace(dims.bits(), world().group(members)).first;
  }
  // Traces call a group after the last mesh to ask for it, unless that has only default names.
  std::string label;
  for (const int dim : dims.list()) {
    if (shape()[dim] > 1) label += (label.empty() ? "" : "+") + names()[dim];
  }
  std::string& kept = found->second.state().mesh_dims;
  if (kept.empty() || !label.starts_with("dim")) kept = std::move(label);
  return found->second;
}

Links DeviceMesh::links() const {
  const CostModel& model = cost_model(device());
  Links links;
  for (int dim = 0; dim < ndim(); ++dim) {
    const auto named = model.by_dim_name.find(names()[dim]);
    const bool crosses = grid_of(*this).crossing_hosts.contains(dim);
    links.push_back(named != model.by_dim_name.end() ? named->second
                    : crosses                        ? model.between_hosts
                                                     : model.within_host);
  }
  return links;
}

bool DeviceMesh::operator==(const DeviceMesh& other) const {
  return state_ == other.state_ || (state_ && other.state_ && state_->grid == other.state_->grid);
}

uint64_t DeviceMesh::hash() const { return grid_of(*this).hash; }

}  // namespace tessera
