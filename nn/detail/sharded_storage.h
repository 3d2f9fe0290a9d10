#pragma once

#include <string>
#include <vector>

#include "tessera/nn/module.h"

namespace tessera::detail {

/// How one placed parameter is to be stored. It is replicated along the mesh dims of these names.
struct ShardedStorage {
  nn::NamedParameter named;
  /// Those of one unit are gathered together, and units are expected in the order of their numbers.
  int unit;
  std::vector<std::string> fully_sharded = {};
  std::vector<std::string> optimizer_sharded = {};
};

/// Whether it has rows, and is no buffer.
bool can_shard(const nn::Parameter& parameter);

/// The cut that shards the storage of a parameter with these placements.
Shard cut_of_rows(const nn::NamedParameter& named, const Placements& placements);

/// Cuts the parameters, and gives them gatherers. One that has a gatherer keeps it, and can only be
/// cut further for the optimizer.
void store_sharded(const std::vector<ShardedStorage>& parameters, const DeviceMesh& mesh);

}  // namespace tessera::detail
