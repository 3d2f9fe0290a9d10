#pragma once

#include "tessera/checkpoint/detail/entries.h"
#include "tessera/collectives/world.h"

namespace tessera::detail {

/// The ranks that hold the same shard of a tensor, on its mesh and on the other slices like it.
struct Replicas {
  explicit Replicas(const DTensor& x);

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
