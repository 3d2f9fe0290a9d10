#pragma once

#include <concepts>
#include <functional>
#include <iosfwd>
#include <memory>
#include <string>
#include <vector>

#include "tessera/collectives/world.h"
#include "tessera/placements/cost_model.h"

namespace tessera {
namespace detail {
struct MeshState;
}

/// A mesh dim. One size may be -1, which takes up the rest. Without a name it is "dim0", "dim1",
/// ...
struct MeshDim {
  MeshDim(int64_t size) : size(size) {}
  MeshDim(std::string name, int64_t size) : name(std::move(name)), size(size) {}

  std::string name;
  int64_t size;
};

struct MeshOptions {
  /// The world ranks that fill the mesh in row-major order: any of them, in any order. By default,
  /// all.
  std::vector<int> ranks = {};
  Device device = Device::cpu;
};

/// Named dims over an ordered list of ranks. Making, slicing or reshaping one never communicates.
///
/// A rank may hold a mesh that it is not in. It then holds no data of that mesh's tensors, and
/// passes through their ops.
class DeviceMesh {
 public:
  /// No mesh yet.
  DeviceMesh() = default;
  DeviceMesh(const World& world, const std::vector<MeshDim>& dims, const MeshOptions& options = {});
  template <std::same_as<Shape> Sizes>
  DeviceMesh(const World& world, const Sizes& sizes, const MeshOptions& options = {})
      : DeviceMesh(world, std::vector<MeshDim>(sizes.begin(), sizes.end()), options) {}

  const World& world() const;
  Device device() const;
  const Shape& shape() const;
  int ndim() const { return shape().size(); }
  const std::vector<std::string>& names() const;
  /// The position of the dim called `name`.
  int dim(std::string_view name) const;
  int size() const { return static_cast<int>(ranks().size()); }
  int64_t size(std::string_view name) const { return shape()[dim(name)]; }
  /// In row-major order.
  const std::vector<int>& ranks() const;

  /// Whether the calling rank is in the mesh.
  bool is_member() const;
  /// Where the calling rank, which must be a member, stands.
  const Coordinate& coordinate() const;
  int64_t coordinate(std::string_view name) const { return coordinate()[dim(name)]; }
  Coordinate coordinate_of(int rank) const;
  int rank_at(const Coordinate& at) const;

  /// The slice along these dims, in this order, that the calling rank is in.
  DeviceMesh slice(const std::vector<std::string>& names) const;
  DeviceMesh operator[](std::string_view name) const { return slice({std::string(name)}); }
  /// The ranks at `index` along the dim `name`, whether or not the caller is among them. It is a
  /// root of its own without that dim, or with a size of 1 there if the mesh has no other.
  DeviceMesh at(std::string_view name, int64_t index) const;
  /// With these dims (by default all) merged into one, in this order and in the place of the
  /// earliest. Unless `name` is given, it joins theirs with "_".
  DeviceMesh flatten(const std::vector<std::string>& names = {},
                     const std::string& name = {}) const;
  /// With the dim `name` divided into `dims`.
  DeviceMesh unflatten(std::string_view name, const std::vector<MeshDim>& dims) const;
  /// The mesh with the dims of all `parts`, which are slices of one root along different dims.
  static DeviceMesh concatenate(const std::vector<DeviceMesh>& parts);

  /// The mesh that this one was sliced or reshaped from, or itself.
  DeviceMesh root() const;
  /// The mesh of the calling rank alone, on which local values live.
  DeviceMesh local() const;

  /// The ranks that differ from the caller only along these dims, in row-major order.
  Communicator communicator(MeshDimSet dims) const;
  Communicator communicator(std::string_view name) const {
    return communicator(MeshDimSet::of(dim(name)));
  }
  Communicator communicator() const { return communicator(MeshDimSet::all(ndim())); }

  /// What the cost model charges along each dim.
  Links links() const;

  /// Meshes with the same ranks, shape and device are equal, whatever their names and roots.
  /// Both take constant time, and the hash is the same on every rank.
  bool operator==(const DeviceMesh& other) const;
  uint64_t hash() const;

 private:
  friend struct detail::MeshState;

  std::shared_ptr<const detail::MeshState> state_;
};

/// "mesh(dp=2, tp=3)", with the ranks and the device where they are not the default.
std::string to_string(const DeviceMesh& mesh);
std::ostream& operator<<(std::ostream& out, const DeviceMesh& mesh);

/// Reads "dp=2,tp=3".
std::vector<MeshDim> parse_mesh_dims(std::string_view text);

}  // namespace tessera

template <>
struct std::hash<tessera::DeviceMesh> {
  size_t operator()(const tessera::DeviceMesh& mesh) const { return mesh.hash(); }
};
