#pragma once

#include <functional>
#include <memory>

#include "tessera/context_parallel/detail/visibility.h"

namespace tessera::detail {

/// Keys and values, or their gradients: [batch, key heads, keys, *].
struct KeysAndValues {
  Tensor k;
  Tensor v;
};

/// Brings each block of keys and values to the ranks whose queries see some of it. In step s a rank
/// works on the block of the rank s places before it, while the next one travels. So it holds at
/// most two beside its own.
class Ring {
 public:
  /// Is given a block and the global positions of its keys. In backward it returns their gradients.
  using Visit = std::function<KeysAndValues(const KeysAndValues&, const Runs&)>;

  virtual ~Ring() = default;

  void forward(const KeysAndValues& own, const Visit& visit) const { go_round(own, visit, false); }
  /// The gradients of `own`, to which the visits' are added in a fixed order.
  KeysAndValues backward(const KeysAndValues& own, const Visit& visit) const {
    return go_round(own, visit, true);
  }

 protected:
  static constexpr int kKeys = 2;

  /// The coordinates of the ring's members, in their order.
  static std::vector<Coordinate> members_of(const AttentionSchedule& schedule);
  static KeysAndValues part_of(const KeysAndValues& block, const Runs& positions);
  /// Nobody else may see `total`.
  static void add_at(const KeysAndValues& total, const Runs& positions, const KeysAndValues& terms);

 private:
  virtual KeysAndValues go_round(const KeysAndValues& own, const Visit& visit,
                                 bool returns) const = 0;
};

/// Blocks come straight from their owners, cut down to the keys that the receiver sees, and their
/// gradients go straight back. That moves the fewest bytes.
std::unique_ptr<Ring> direct_ring(const AttentionSchedule& schedule, const Visibility& visibility);

/// Blocks and their gradients pass from neighbour to neighbour. It suits GPUs, where each peer
/// costs memory and the neighbours have the fastest links.
std::unique_ptr<Ring> relay_ring(const AttentionSchedule& schedule, const Visibility& visibility);

}  // namespace tessera::detail
