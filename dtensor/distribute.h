#pragma once

#include <optional>

#include "tessera/collectives/local_tensor.h"
#include "tessera/dtensor/dtensor.h"

namespace tessera {

struct DistributeOptions {
  /// The world rank whose data counts; by default the mesh's first.
  std::optional<int> source = {};
  /// Each rank cuts its shard from its own copy instead, without communication. The copies must
  /// be equal.
  bool from_own_copy = false;
};

/// Spreads a whole tensor over a mesh. Members other than the source may pass an undefined one.
DTensor distribute_tensor(const Tensor& whole, const DeviceMesh& mesh, const Placements& placements,
                          const DistributeOptions& options = {});

/// Every rank's shard of `x`, by position in the mesh, on all of them. For tests and debugging.
LocalTensor shards_of(const DTensor& x);

}  // namespace tessera
