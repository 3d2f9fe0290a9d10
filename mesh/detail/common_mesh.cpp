#include "tessera/mesh/detail/common_mesh.h"

#include <algorithm>
#include <set>

#include "tessera/base/detail/bounded_cache.h"
#include "tessera/base/detail/format.h"
#include "tessera/base/rank_context.h"
#include "tessera/mesh/detail/mesh_state.h"
#include "tessera/mesh/detail/stage_mesh.h"

namespace tessera::detail {
namespace {

/// Takes `part` off the outer end of `rest`, if that is how `rest` begins.
bool take_outer(Axes& rest, const Axes& part) {
  Axes left = rest;
  for (const Axis axis : part) {
    if (left.empty() || left[0].span() != axis.span() || left[0].size % axis.size != 0) {
      return false;
    }
    left[0].size /= axis.size;
    if (left[0].size == 1) left.erase(0);
  }
  rest = left;
  return !part.empty();
}

/// For each dim of `mesh`, the dims of `host` whose product it is.
std::optional<std::vector<Dims>> embedding(const DeviceMesh& mesh, const DeviceMesh& host) {
  const std::vector<Axes>& offered = MeshState::of(host).axes;
  std::vector<Dims> dims;
  for (Axes rest : MeshState::of(mesh).axes) {
    dims.emplace_back();
    while (!rest.empty()) {
      int next = 0;
      while (next < host.ndim() && !take_outer(rest, offered[next])) ++next;
      if (next == host.ndim()) return std::nullopt;
      dims.back().push_back(next);
    }
  }
  return dims;
}

std::string name_of(Axis axis, const DeviceMesh& a, const DeviceMesh& b, size_t position) {
  for (const DeviceMesh& mesh : {a.root(), a, b}) {
    const std::vector<Axes>& axes = MeshState::of(mesh).axes;
    const auto found = std::ranges::find(axes, Axes{axis});
    if (found != axes.end()) return mesh.names()[found - axes.begin()];
  }
  return text("part{}", position);
}

/// For two slices of one root, neither of which has all the dims of the other.
std::optional<DeviceMesh> join_slices(const DeviceMesh& a, const DeviceMesh& b) {
  std::vector<Axis> used;
  std::set<int64_t, std::greater<>> edges;
  for (const DeviceMesh& mesh : {a, b}) {
    for (const Axes& dim : MeshState::of(mesh).axes) {
      used.insert(used.end(), dim.begin(), dim.end());
    }
  }
  for (const Axis axis : used) edges.insert({axis.stride, axis.span()});
  std::vector<std::string> names;
  std::vector<Axes> axes;
  int64_t span = *edges.begin();
  for (const int64_t stride : edges) {
    if (span % stride != 0) return std::nullopt;
    const Axis piece{std::exchange(span, stride) / stride, stride};
    const auto covers = [&](Axis axis) {
      return axis.stride <= stride && piece.span() <= axis.span();
    };
    if (piece.size == 1 || std::ranges::none_of(used, covers)) continue;
    std::string name = name_of(piece, a, b, names.size());
    while (std::ranges::find(names, name) != names.end()) name += "'";
    names.push_back(std::move(name));
    axes.push_back({piece});
  }
  if (axes.size() > kMaxMeshDims) return std::nullopt;
  return MeshState::derive(a, std::move(names), std::move(axes));
}

DeviceMesh add_other_slices(const DeviceMesh& mesh) {
  int64_t span = mesh.root().size();
  std::vector<Axes> axes = MeshState::of(mesh).axes;
  std::vector<Axis> used;
  for (const Axes& dim : axes) used.insert(used.end(), dim.begin(), dim.end());
  std::ranges::sort(used, [](Axis a, Axis b) { return a.stride > b.stride; });
  Axes gaps;
  for (const Axis axis : used) {
    append_axis(gaps, {span / axis.span(), axis.span()});
    span = axis.stride;
  }
  append_axis(gaps, {span, 1});
  axes.insert(axes.begin(), gaps);
  std::vector<std::string> names = mesh.names();
  names.insert(names.begin(), "slices of " + join(names));
  return MeshState::derive(mesh, std::move(names), std::move(axes));
}

Layout lift_anew(const Layout& layout, const DeviceMesh& mesh, const DeviceMesh& common) {
  const std::optional<std::vector<Dims>> found =
      mesh.root() == common.root() ? embedding(mesh, common) : std::nullopt;
  if (!found) {
    fail("{} is not a slice of {}; redistribute the tensor to that mesh first", mesh, common);
  }
  const std::vector<Dims>& parts = *found;
  const auto lifted = [&](MeshDimSet dims) {
    MeshDimSet all;
    for (const int dim : dims.list()) all |= MeshDimSet::of(parts[dim]);
    return all;
  };
  std::vector<DimLayout> dims;
  for (const DimLayout& dim : layout.dims()) {
    dims.emplace_back(common.shape(), dim.extent(), lifted(dim.mesh_dims()),
                      [&](const Coordinate& at) {
                        Coordinate own;
                        for (const Dims& part : parts) {
                          own.push_back(position_along(common.shape(), part, at));
                        }
                        return dim.indices(own);
                      });
  }
  return {common.shape(), std::move(dims), {lifted(layout.pending().dims), layout.pending().op}};
}

/// What `make` gives for two meshes and perhaps a layout. Making a mesh or a layout visits every
/// rank in it, which an op must not pay for at each call.
template <class Make>
auto remembered(const DeviceMesh& a, const DeviceMesh& b, const Layout& layout, const Make& make) {
  // It keeps alive what the key points to. Each `Make` has its own type, and so its own cache.
  struct Known {
    DeviceMesh a;
    DeviceMesh b;
    Layout layout;
    std::invoke_result_t<Make> value;
  };
  const CacheKey key = {key_of(&MeshState::of(a)), key_of(&MeshState::of(b)),
                        key_of(layout.identity())};
  BoundedCache<Known>& cache = RankContext::current().state<BoundedCache<Known>>();
  return cache.get(key, [&] { return Known{a, b, layout, make()}; })->value;
}

}  // namespace

std::optional<DeviceMesh> common_mesh(const DeviceMesh& a, const DeviceMesh& b) {
  if (a == b) return a;
  if (a.root() != b.root()) return std::nullopt;
  return remembered(a, b, {}, [&] {
    return embedding(b, a) ? a : embedding(a, b) ? b : join_slices(a, b);
  });
}

DeviceMesh require_common_mesh(std::string_view op, const DeviceMesh& a, const DeviceMesh& b) {
  if (const std::optional<DeviceMesh> stage = later_stage(a, b)) return *stage;
  if (const std::optional<DeviceMesh> common = common_mesh(a, b)) return *common;
  fail(
      "{}: the operands are on {} and on {}, which are not slices of one root mesh; move one with "
      "redistribute, or with from_local if it is a local value",
      op, a, b);
}

DeviceMesh with_other_slices(const DeviceMesh& mesh) {
  if (mesh.size() == mesh.root().size()) return mesh;
  return remembered(mesh, mesh, {}, [&] { return add_other_slices(mesh); });
}

Layout lift(const Layout& layout, const DeviceMesh& mesh, const DeviceMesh& common) {
  if (mesh == common) return layout;
  return remembered(mesh, common, layout, [&] { return lift_anew(layout, mesh, common); });
}

}  // namespace tessera::detail
