#pragma once

#include <map>
#include <string>
#include <vector>

#include "tessera/checkpoint/detail/split_sum.h"
#include "tessera/checkpoint/detail/stored_pieces.h"
#include "tessera/tensor/tensor.h"

namespace tessera::detail {

/// What has been read of a tensor, in numbers that add up over the ranks.
struct ReadTally {
  int64_t elements = 0;
  SplitSum weight;
  SplitSum checksum;
  /// A piece's stored checksum counts for whoever reads its first element. So it counts as often as
  /// the piece is read, however the readers cut it.
  SplitSum stored_checksum;
};

/// What one rank has read of a checkpoint.
struct ReadShards {
  std::map<std::string, Tensor> shards;
  /// For each tensor, in the index's order.
  std::vector<ReadTally> tallies;
  /// Of tensor data.
  int64_t bytes = 0;
};

/// Reads the `wanted` elements of the index's tensors, and no others.
ReadShards read_shards(const Index& index, const WantedElements& wanted);

/// Refuses the sum of all ranks' tallies unless they have read each element equally often.
void check_read_whole(const Index& index, const std::vector<ReadTally>& tallies);

/// The first tensor whose data does not fit its checksums, by that sum, or none.
std::string first_corrupt_tensor(const Index& index, const std::vector<ReadTally>& tallies);

/// Names the file at fault: reads whole each piece of `name` whose first element is wanted, and
/// throws if one does not fit its checksum.
void check_pieces(const Index& index, const WantedElements& wanted, const std::string& name);

}  // namespace tessera::detail
