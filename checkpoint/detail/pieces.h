#pragma once

#include <map>
#include <string>
#include <vector>

#include "tessera/checkpoint/detail/index.h"
#include "tessera/tensor/tensor.h"

namespace tessera::detail {

/// What one rank has read of a checkpoint.
struct ReadShards {
  std::map<std::string, Tensor> shards;
  /// For each piece in the index's order: the elements read, and the two halves of their checksum,
  /// which can be added over the ranks without overflow.
  std::vector<int64_t> tallies;
  /// Of tensor data.
  int64_t bytes = 0;
};

/// Reads the `wanted` elements of the index's tensors, and no others.
ReadShards read_shards(const std::string& dir, const Index& index,
                       const std::map<std::string, Selection>& wanted);

/// Checks the sum of all ranks' tallies. Together they must have read each piece whole, and each of
/// its elements equally often.
void check_tallies(const std::string& dir, const Index& index, const std::vector<int64_t>& tallies);

}  // namespace tessera::detail
