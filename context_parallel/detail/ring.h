#pragma once

#include <functional>
#include <optional>

#include "tessera/context_parallel/detail/visibility.h"

namespace tessera::detail {

/// Keys and values, or their gradients: [batch, key heads, keys, *].
struct KeysAndValues {
  Tensor k;
  Tensor v;
};

/// Brings each block of keys and values to the ranks whose queries see some of it.
///
/// In step s a rank works on the block of the rank s places before it, while the next one travels.
/// Blocks come straight from their owners, cut down to the keys that the receiver sees, so a rank
/// holds at most two beside its own. Every rank posts its sends and receives in the same order of
/// steps, which is how they match.
class Ring {
 public:
  /// Is given a block and the global positions of its keys. In backward it returns their gradients.
  using Visit = std::function<KeysAndValues(const KeysAndValues&, const Runs&)>;

  Ring(const AttentionSchedule& schedule, const Visibility& visibility);

  void forward(const KeysAndValues& own, const Visit& visit) const;
  /// The gradients of `own`: each visit's go back to the owner, who adds them in a fixed order.
  KeysAndValues backward(const KeysAndValues& own, const Visit& visit) const;

 private:
  struct Step {
    int source = 0;
    int target = 0;
    /// The keys that come from the source, and the positions in the own block of those that go.
    Runs incoming;
    Runs outgoing;
  };
  class Transfer;

  KeysAndValues go_round(const KeysAndValues& own, const Visit& visit, bool returns) const;

  std::optional<Communicator> group_;
  std::vector<Step> steps_;
};

}  // namespace tessera::detail
