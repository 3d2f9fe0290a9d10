#pragma once

#include <map>

#include "tessera/checkpoint/detail/entries.h"
#include "tessera/collectives/world.h"

namespace tessera::detail {

/// `with_other_slices` takes time in proportion to the world, so it is asked once for each mesh.
class WholeMeshes {
 public:
  const DeviceMesh& of(const DeviceMesh& mesh);

 private:
  /// By the hashes of the mesh and of its root.
  std::map<std::pair<uint64_t, uint64_t>, DeviceMesh> known_;
};

/// The ranks that hold the same shard of a tensor, on its mesh and on the other slices like it.
struct Replicas {
  Replicas(const DTensor& x, WholeMeshes& meshes);

  /// The tensor's mesh with its other slices, and the dims of it that do not cut the tensor.
  DeviceMesh mesh;
  Dims dims;
  int64_t count = 1;
  /// The caller's place among them, if it is in the mesh.
  int64_t own = 0;
};

/// Gives each entry a tensor with nothing pending, so that its shards are its values. Throws on all
/// ranks if the replicas of one differ.
///
/// Collective. The ranks have agreed on the entries' names.
void reduce_and_compare(const World& world, Entries& entries);

}  // namespace tessera::detail
