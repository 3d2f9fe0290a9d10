#pragma once

#include <cstdint>

namespace tessera::detail {

struct Entries;

/// Of the last checkpoint that a dry run would have saved. It lies in the `RankContext`.
struct ForeseenCheckpoint {
  /// Of all files. The length of their headers is an estimate.
  int64_t bytes = 0;
  int64_t index_bytes = 0;
};

ForeseenCheckpoint foresee_checkpoint(const Entries& entries, int ranks);

}  // namespace tessera::detail
