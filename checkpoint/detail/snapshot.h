#pragma once

#include <map>
#include <string>

#include "tessera/checkpoint/detail/data_file.h"
#include "tessera/checkpoint/detail/entries.h"
#include "tessera/checkpoint/detail/index.h"

namespace tessera::detail {

/// A rank's share of a checkpoint.
struct Snapshot {
  /// Each tensor stands in the manifest of one rank, and the values in that of the first.
  Index manifest;
  std::map<std::string, PieceToWrite> pieces;
  /// In the whole checkpoint.
  int64_t tensor_count = 0;
};

/// Settles who writes what, in a fixed number of collectives. The ranks have agreed on the entries'
/// names and shapes, and nothing in them is pending.
Snapshot take_snapshot(const World& world, const Entries& entries);

/// The index that a save would write if all ranks were like the caller.
Index foresee_index(const Entries& entries);

}  // namespace tessera::detail
