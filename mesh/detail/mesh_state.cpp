#include "tessera/mesh/detail/mesh_state.h"

#include <algorithm>

#include "tessera/base/detail/format.h"
#include "tessera/base/detail/hash.h"
#include "tessera/base/detail/weak_table.h"
#include "tessera/base/rank_context.h"
#include "tessera/mesh/detail/stage_mesh.h"

namespace tessera::detail {
namespace {

/// The meshes that a rank still holds, by the hash of their grid.
using MeshTable = WeakTable<const MeshState>;

MeshDimSet dims_crossing_hosts(const World& world, const Shape& shape,
                               const std::vector<int>& ranks) {
  MeshDimSet crossing;
  const Shape strides = row_major_strides(shape);
  for (int dim = 0; dim < shape.size(); ++dim) {
    for (int64_t i = 0; i < std::ssize(ranks) && !crossing.contains(dim); ++i) {
      if (i / strides[dim] % shape[dim] > 0 &&
          world.host_of(ranks[i]) != world.host_of(ranks[i - strides[dim]])) {
        crossing |= MeshDimSet::of(dim);
      }
    }
  }
  return crossing;
}

void check_names(const std::vector<std::string>& names) {
  if (names.empty() || names.size() > kMaxMeshDims) {
    fail("DeviceMesh: {} dims; a mesh has 1 to {}", names.size(), kMaxMeshDims);
  }
  for (const std::string& name : names) {
    if (std::ranges::count(names, name) > 1) {
      fail("DeviceMesh: \"{}\" stands twice among the dims ({}); each needs its own name", name,
           join(names));
    }
  }
}

}  // namespace

void append_axis(Axes& axes, Axis axis) {
  if (axis.size == 1) return;
  if (!axes.empty() && axes.back().stride == axis.span()) {
    axes.back() = {axes.back().size * axis.size, axis.stride};
  } else {
    axes.push_back(axis);
  }
}

std::pair<std::vector<std::string>, Shape> resolve_dims(std::string_view op,
                                                        const std::vector<MeshDim>& dims,
                                                        int64_t ranks, int first_number) {
  std::vector<std::string> names;
  std::vector<std::string> shown;
  Shape shape;
  for (const MeshDim& dim : dims) {
    names.push_back(dim.name.empty() ? text("dim{}", first_number + names.size()) : dim.name);
    shown.push_back(text("{}={}", names.back(), dim.size));
    shape.push_back(dim.size);
  }
  const int open = shape.find(-1);
  if (open >= 0) shape[open] = 1;
  if (std::ranges::any_of(shape, [](int64_t size) { return size < 1; })) {
    fail("{}: the sizes ({}) must be 1 or more; one may be -1", op, join(shown));
  }
  check_shape(op, shape);
  const int64_t known = numel(shape);
  if (open >= 0 ? ranks % known != 0 : ranks != known) {
    fail("{}: ({}) needs {}{} ranks, but there are {}; change the sizes or the number of ranks", op,
         join(shown), open >= 0 ? "a multiple of " : "", known, ranks);
  }
  if (open >= 0) shape[open] = ranks / known;
  return {std::move(names), shape};
}

void MeshState::refuse_empty() {
  fail("DeviceMesh: this one is empty; make it from a World first");
}

DeviceMesh MeshState::intern(MeshState state, const Shape& shape, std::vector<int> ranks,
                             Device device) {
  check_names(state.names);
  const uint64_t hash = mix_all(mix_all(static_cast<uint64_t>(device), shape), ranks);
  MeshTable& table = RankContext::current().state<MeshTable>();
  const auto stands_in = [](const MeshState& some) { return some.stage && some.stage->stands_in; };
  DeviceMesh mesh;
  mesh.state_ = table.find(hash, [&](const MeshState& known) {
    // Outside a simulation, one thread may hold the meshes of several ranks.
    if (known.world != state.world || known.grid->shape != shape || known.grid->ranks != ranks ||
        known.grid->device != device || stands_in(known) != stands_in(state)) {
      return false;
    }
    state.grid = known.grid;
    return known.names == state.names && known.root == state.root && known.axes == state.axes &&
           (known.stage && state.stage ? *known.stage == *state.stage : known.stage == state.stage);
  });
  if (mesh.state_) return mesh;
  if (!state.grid) {
    const int64_t own = std::ranges::find(ranks, state.world.rank()) - ranks.begin();
    const bool is_member = own < std::ssize(ranks) && !stands_in(state);
    const MeshDimSet crossing = dims_crossing_hosts(state.world, shape, ranks);
    state.grid = std::make_shared<const Grid>(Grid{shape, std::move(ranks), device, hash, is_member,
                                                   unravel(is_member ? own : 0, shape), crossing,
                                                   Layout::replicated({}, shape)});
  }
  mesh.state_ = std::make_shared<const MeshState>(std::move(state));
  table.add(hash, mesh.state_);
  return mesh;
}

DeviceMesh MeshState::make_root(const World& world, std::vector<std::string> names,
                                const Shape& shape, std::vector<int> ranks, Device device,
                                std::shared_ptr<const StageTag> stage) {
  const Shape strides = row_major_strides(shape);
  std::vector<Axes> axes(shape.size());
  for (int dim = 0; dim < shape.size(); ++dim) append_axis(axes[dim], {shape[dim], strides[dim]});
  return intern({world, nullptr, std::move(names), nullptr, std::move(axes), std::move(stage)},
                shape, std::move(ranks), device);
}

DeviceMesh MeshState::part_of(const DeviceMesh& mesh, int dim, const std::vector<int>& positions,
                              bool keeps_dim, std::shared_ptr<const StageTag> stage) {
  Shape shape = mesh.shape();
  const int64_t stride = row_major_strides(shape)[dim];
  std::vector<int> ranks;
  for (int64_t outer = 0; outer < mesh.size(); outer += stride * shape[dim]) {
    for (const int position : positions) {
      const auto first = mesh.ranks().begin() + outer + position * stride;
      ranks.insert(ranks.end(), first, first + stride);
    }
  }
  std::vector<std::string> names = mesh.names();
  shape[dim] = std::ssize(positions);
  if (!keeps_dim && shape.size() > 1) {
    shape.erase(dim);
    names.erase(names.begin() + dim);
  }
  return make_root(mesh.world(), std::move(names), shape, std::move(ranks), mesh.device(),
                   std::move(stage));
}

DeviceMesh MeshState::derive(const DeviceMesh& relative, std::vector<std::string> names,
                             std::vector<Axes> axes) {
  const std::shared_ptr<const MeshState> root =
      of(relative).root ? relative.state_->root : relative.state_;
  const Grid& whole = *root->grid;
  const int64_t own = ravel(whole.at, whole.shape);
  std::vector<int64_t> positions = {own};
  Shape shape;
  for (const Axes& dim : axes) {
    shape.push_back(1);
    for (const Axis axis : dim) {
      shape.back() *= axis.size;
      std::vector<int64_t> finer;
      for (const int64_t position : positions) {
        for (int64_t i = 0; i < axis.size; ++i) {
          finer.push_back(position + (i - own / axis.stride % axis.size) * axis.stride);
        }
      }
      positions = std::move(finer);
    }
  }
  std::vector<int> ranks;
  ranks.reserve(positions.size());
  for (const int64_t position : positions) ranks.push_back(whole.ranks[position]);
  return intern({root->world, nullptr, std::move(names), root, std::move(axes), root->stage}, shape,
                std::move(ranks), whole.device);
}

}  // namespace tessera::detail
