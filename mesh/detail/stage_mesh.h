#pragma once

// The meshes of a pipeline. Stage `s` at position `i` along the dim "pp" of the whole mesh lives on
// a mesh that equals `whole.at("pp", i)`. A tag tells it from other stages on the same ranks.

#include <algorithm>
#include <optional>
#include <vector>

#include "tessera/mesh/detail/mesh_state.h"

namespace tessera::detail {

struct StagePlace {
  int stage;
  /// Along the pipeline's mesh dim.
  int position;

  bool operator==(const StagePlace&) const = default;
};

struct StageTag {
  DeviceMesh whole;
  int dim;
  /// One stage, or in ascending order those that share a parameter. A shared mesh keeps the dim.
  std::vector<StagePlace> places;
  /// No rank is a member of a stand-in, so its own ranks pass through its ops too.
  bool stands_in = false;
  /// Made when it is first needed.
  mutable DeviceMesh stand_in = {};

  int stage() const { return places[0].stage; }
  bool is_shared() const { return places.size() > 1; }
  bool serves(int stage) const { return std::ranges::count(places, stage, &StagePlace::stage) > 0; }
  bool operator==(const StageTag& other) const {
    return &MeshState::of(whole) == &MeshState::of(other.whole) && dim == other.dim &&
           places == other.places && stands_in == other.stands_in;
  }
};

/// Null for a mesh that is no part of a pipeline.
inline const StageTag* stage_of(const DeviceMesh& mesh) { return MeshState::of(mesh).stage.get(); }

/// The whole mesh of its pipeline, or else `mesh` itself.
inline const DeviceMesh& whole_mesh_of(const DeviceMesh& mesh) {
  return stage_of(mesh) != nullptr ? stage_of(mesh)->whole : mesh;
}

/// `whole` is a root.
DeviceMesh make_stage_mesh(const DeviceMesh& whole, int dim, std::vector<StagePlace> places);
/// Of the root of `mesh`, which has a tag.
DeviceMesh stand_in_for(const DeviceMesh& mesh);

/// Where tensors on two meshes meet, if those have different roots in one pipeline: on the later
/// stage. The whole mesh and shared ones come before all stages.
std::optional<DeviceMesh> later_stage(const DeviceMesh& a, const DeviceMesh& b);

/// The layout on a mesh of the shape `mesh` in which ranks hold what they do in `layout`. The two
/// meshes differ only in having `dim` or in its size, and nothing is cut or pending along it.
Layout across_stage_dim(const Layout& layout, int dim, const Shape& mesh);

}  // namespace tessera::detail
