#pragma once

#include <map>
#include <optional>

#include "tessera/mesh/device_mesh.h"
#include "tessera/placements/layout.h"

namespace tessera::detail {

/// `size` positions, `stride` apart, in the root mesh's list of ranks.
struct Axis {
  int64_t size;
  int64_t stride;

  int64_t span() const { return size * stride; }
  bool operator==(const Axis&) const = default;
};

/// A mesh dim as a row-major product of axes. Neighbours are merged, and none has size 1.
using Axes = SmallVector<Axis, 2>;

/// What equal meshes share.
struct Grid {
  Shape shape;
  std::vector<int> ranks;
  Device device;
  uint64_t hash;
  bool is_member;
  /// The origin for a rank that is no member: it plans as the first rank does.
  Coordinate at;
  MeshDimSet crossing_hosts;
  Layout scalar_layout;
  mutable std::map<uint32_t, Communicator> communicators = {};
};

struct StageTag;

/// A grid with names and a place in a root. Both are interned while anything holds them.
struct MeshState {
  World world;
  std::shared_ptr<const Grid> grid;
  std::vector<std::string> names;
  /// Null for a root.
  std::shared_ptr<const MeshState> root;
  std::vector<Axes> axes;
  /// Of a root that is a part of a pipeline, and of its slices.
  std::shared_ptr<const StageTag> stage = {};

  static const MeshState& of(const DeviceMesh& mesh) {
    if (!mesh.state_) refuse_empty();
    return *mesh.state_;
  }
  [[noreturn]] static void refuse_empty();

  static DeviceMesh make_root(const World& world, std::vector<std::string> names,
                              const Shape& shape, std::vector<int> ranks, Device device,
                              std::shared_ptr<const StageTag> stage = {});
  /// The root whose ranks are those of `mesh` at these `positions` along `dim`. Unless it
  /// `keeps_dim` or has no other, there is one position, and that dim is left out.
  static DeviceMesh part_of(const DeviceMesh& mesh, int dim, const std::vector<int>& positions,
                            bool keeps_dim, std::shared_ptr<const StageTag> stage = {});
  /// The mesh along `axes` of the root of `relative` through the calling rank.
  static DeviceMesh derive(const DeviceMesh& relative, std::vector<std::string> names,
                           std::vector<Axes> axes);

 private:
  static DeviceMesh intern(MeshState state, const Shape& shape, std::vector<int> ranks,
                           Device device);
};

inline const Grid& grid_of(const DeviceMesh& mesh) { return *MeshState::of(mesh).grid; }

/// Adds an axis inside the others.
void append_axis(Axes& axes, Axis axis);

/// The names and sizes of `dims`, which must hold `ranks` ranks.
std::pair<std::vector<std::string>, Shape> resolve_dims(std::string_view op,
                                                        const std::vector<MeshDim>& dims,
                                                        int64_t ranks, int first_number = 0);

}  // namespace tessera::detail
