#include "tessera/mesh/detail/stage_mesh.h"

#include <set>
#include <tuple>

#include "tessera/base/detail/bounded_cache.h"
#include "tessera/base/rank_context.h"

namespace tessera::detail {
namespace {

DeviceMesh tagged_mesh(StageTag tag) {
  std::set<int> positions;
  for (const StagePlace place : tag.places) positions.insert(place.position);
  const auto shared = std::make_shared<const StageTag>(std::move(tag));
  return MeshState::part_of(shared->whole, shared->dim, {positions.begin(), positions.end()},
                            shared->is_shared(), shared);
}

Layout translated(const Layout& layout, int dim, const Shape& mesh) {
  const Shape& before = layout.mesh_shape();
  const int shift = mesh.size() - before.size();
  const auto renumbered = [&](MeshDimSet dims) {
    MeshDimSet all;
    for (const int old : dims.list()) all |= MeshDimSet::of(old < dim ? old : old + shift);
    return all;
  };
  std::vector<DimLayout> dims;
  for (const DimLayout& cut : layout.dims()) {
    dims.emplace_back(mesh, cut.extent(), renumbered(cut.mesh_dims()), [&](Coordinate at) {
      if (shift >= 0) at.erase(dim);
      if (shift <= 0) at.insert(dim, 0);
      return cut.indices(at);
    });
  }
  return {mesh, std::move(dims), {renumbered(layout.pending().dims), layout.pending().op}};
}

}  // namespace

DeviceMesh make_stage_mesh(const DeviceMesh& whole, int dim, std::vector<StagePlace> places) {
  return tagged_mesh({whole, dim, std::move(places)});
}

DeviceMesh stand_in_for(const DeviceMesh& mesh) {
  const StageTag& tag = *stage_of(mesh);
  if (!mesh.is_member()) return mesh.root();
  if (tag.stand_in == DeviceMesh())
    tag.stand_in = tagged_mesh({tag.whole, tag.dim, tag.places, true});
  return tag.stand_in;
}

std::optional<DeviceMesh> later_stage(const DeviceMesh& a, const DeviceMesh& b) {
  const StageTag* of_a = stage_of(a);
  const StageTag* of_b = stage_of(b);
  if (of_a == of_b || whole_mesh_of(a).root() != whole_mesh_of(b).root()) return std::nullopt;
  const auto order = [](const StageTag* tag) {
    return tag == nullptr ? std::tuple(false, -1, false)
                          : std::tuple(!tag->is_shared(), tag->stage(), tag->stands_in);
  };
  const DeviceMesh& later = order(of_a) < order(of_b) ? b : a;
  const StageTag& tag = *stage_of(later);
  return tag.is_shared() ? make_stage_mesh(tag.whole, tag.dim, {tag.places[0]}) : later.root();
}

Layout across_stage_dim(const Layout& layout, int dim, const Shape& mesh) {
  if (layout.mesh_shape() == mesh) return layout;
  // The source keeps alive what the key points to.
  struct Translation {
    Layout source;
    Layout result;
  };
  CacheKey key = {key_of(layout.identity()), static_cast<uint64_t>(dim)};
  for (const int64_t size : mesh) key.push_back(size);
  const auto make = [&] { return Translation{layout, translated(layout, dim, mesh)}; };
  return RankContext::current().state<BoundedCache<Translation>>().get(key, make)->result;
}

}  // namespace tessera::detail
