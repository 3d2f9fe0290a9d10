#pragma once

#include <optional>
#include <vector>

#include "tessera/dtensor/op_definition.h"

namespace tessera::detail {

/// The shards that a function's products and attention made in its first run, for its second.
class CostlyResults {
 public:
  using Kernel = std::function<OpShards()>;

  OpShards run_first(bool is_costly, const Kernel& kernel);
  /// An op of the first run has saved `x` for backward.
  void note_saved(const DTensor& x);
  /// Lets go of the results that came too late to affect anything saved, such as a block's output.
  void finish_first();
  /// None if the second run has more costly ops than the first, or others.
  std::optional<OpShards> run_again(const Call& call, bool is_costly, const Kernel& kernel);

 private:
  struct Entry {
    /// Counts the ops of the first run.
    int64_t op;
    std::vector<Tensor> shards;
  };

  std::vector<Entry> entries_;
  int64_t ops_ = 0;
  int64_t last_needed_op_ = 0;
  size_t next_ = 0;
};

}  // namespace tessera::detail
