#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "tessera/dtensor/dtensor.h"

namespace tessera {

struct FromLocalOptions {
  /// The global shape. With it nothing is communicated, and each rank only checks its own piece.
  std::optional<Shape> shape = {};
};

/// The tensor whose shards the ranks pass. They learn each other's shapes, so pieces under a plain
/// Shard may have any sizes; pieces that do not fit together are refused on all ranks. Replicas
/// must be equal. A rank outside the mesh, which hears nothing, assumes that all pieces are like
/// its own.
DTensor from_local(const Tensor& shard, const DeviceMesh& mesh, const Placements& placements,
                   const FromLocalOptions& options = {});
/// The same with gradients, for a tensor on the rank's own mesh. Each replica gets all of its
/// gradient.
DTensor from_local(const DTensor& shard, const DeviceMesh& mesh, const Placements& placements,
                   const FromLocalOptions& options = {});

struct LocalMapOptions {
  /// For each result: how the ranks' values make a tensor.
  std::vector<Placements> results;
  /// For each input: the layout that the function needs. Where missing or empty, its own.
  std::vector<Placements> inputs = {};
  /// For each input: as for `DTensor::to_local`.
  std::vector<Placements> input_grads = {};
  /// For each result: its global shape, which spares a collective.
  std::vector<Shape> result_shapes = {};
};

using LocalFunction = std::function<std::vector<DTensor>(const std::vector<DTensor>&)>;

/// Runs `function` on each rank's shards of `inputs`, which are on one mesh. Gradients flow
/// through. A random draw for a shard is an error there: draw outside, and pass it as an input.
std::vector<DTensor> local_map(const LocalFunction& function, const std::vector<DTensor>& inputs,
                               const LocalMapOptions& options);

}  // namespace tessera
