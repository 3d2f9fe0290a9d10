#pragma once

#include <memory>
#include <optional>

#include "tessera/dtensor/dtensor.h"

namespace tessera::detail {

/// Adds up how often each expert of a layer was chosen, without communication. Each rank keeps a
/// term of the sum over the whole mesh, to which the ranks of other stages and of replicas add
/// nothing.
class LoadCounter {
 public:
  explicit LoadCounter(bool counts_outside_training = false)
      : counts_outside_training_(counts_outside_training) {}

  bool counts_outside_training() const { return counts_outside_training_; }
  bool has_picks() const { return has_picks_; }
  void add(const DTensor& picks);
  /// The sum, replicated on the whole mesh, after which it starts anew. If nothing was ever added,
  /// it is zeros on the whole mesh of `fallback`.
  DTensor take(int64_t experts, const DeviceMesh& fallback);

 private:
  bool counts_outside_training_;
  std::optional<DeviceMesh> whole_;
  Tensor term_;
  bool has_picks_ = false;
  /// Terms of sums over different meshes cannot be added.
  bool has_lost_picks_ = false;
};

/// `counter->add(picks)` as an op, so that a replay counts too.
void count_picks(const std::shared_ptr<LoadCounter>& counter, const DTensor& picks);

}  // namespace tessera::detail
