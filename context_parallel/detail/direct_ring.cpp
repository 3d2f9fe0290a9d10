#include <optional>

#include "tessera/context_parallel/detail/ring.h"
#include "tessera/mesh/detail/mesh_state.h"

namespace tessera::detail {
namespace {

/// Every rank posts its sends and receives in the same order of steps, which is how they match.
class DirectRing final : public Ring {
 public:
  DirectRing(const AttentionSchedule& schedule, const Visibility& visibility);

 private:
  struct Step {
    int source = 0;
    int target = 0;
    /// The keys that come from the source, and the positions in the own block of those that go.
    Runs incoming;
    Runs outgoing;
  };
  class Transfer;

  KeysAndValues go_round(const KeysAndValues& own, const Visit& visit, bool returns) const override;

  std::optional<Communicator> group_;
  std::vector<Step> steps_;
};

/// A pair of tensors that leaves, and a pair that arrives, either of which may have no keys.
class DirectRing::Transfer {
 public:
  Transfer() = default;
  Transfer(const Communicator& group, const KeysAndValues& leaving, int to,
           const KeysAndValues& like, int64_t arriving, int from) {
    for (const Tensor& part : {leaving.k, leaving.v}) {
      if (part.defined() && part.shape()[kKeys] > 0) sends_.push_back(group.send(part, to));
    }
    for (const Tensor& part : {like.k, like.v}) {
      Shape shape = part.shape();
      shape[kKeys] = arriving;
      if (arriving > 0) {
        receives_.push_back(group.receive(shape, part.dtype(), from, part.device()));
      }
    }
  }

  /// Undefined tensors if nothing was to arrive.
  KeysAndValues finish() {
    for (Work& send : std::exchange(sends_, {})) send.wait();
    std::vector<Work> receives = std::exchange(receives_, {});
    return receives.empty() ? KeysAndValues()
                            : KeysAndValues{receives[0].wait(), receives[1].wait()};
  }

 private:
  std::vector<Work> sends_;
  std::vector<Work> receives_;
};

DirectRing::DirectRing(const AttentionSchedule& schedule, const Visibility& visibility) {
  const Arrangement& working = schedule.working;
  const Coordinate& own = grid_of(schedule.mesh).at;
  const Runs own_keys = working.keys.indices(own);
  steps_.push_back({.incoming = own_keys});
  if (working.ring_dims().empty() || !schedule.mesh.is_member()) return;

  group_ = schedule.mesh.communicator(working.ring_dims());
  const std::vector<Coordinate> members = members_of(schedule);
  const Runs seen = visibility.keys_seen_by(working.queries.indices(own));
  const int size = group_->size();
  for (int step = 1; step < size; ++step) {
    const int source = (group_->rank() + size - step) % size;
    const int target = (group_->rank() + step) % size;
    steps_.push_back(
        {source, target, intersect(working.keys.indices(members[source]), seen),
         own_keys.positions_of(visibility.keys_seen_by(working.queries.indices(members[target])))});
  }
}

KeysAndValues DirectRing::go_round(const KeysAndValues& own, const Visit& visit,
                                   bool returns) const {
  KeysAndValues total;
  Transfer returning;
  const auto collect = [&](const Step& step) {
    const KeysAndValues terms = returning.finish();
    if (terms.k.defined()) add_at(total, step.outgoing, terms);
  };
  KeysAndValues block = own;
  for (size_t s = 0; s < steps_.size(); ++s) {
    Transfer coming;
    if (s + 1 < steps_.size()) {
      const Step& next = steps_[s + 1];
      coming = {*group_, part_of(own, next.outgoing), next.target,
                own,     next.incoming.size(),        next.source};
    }
    const Step& step = steps_[s];
    KeysAndValues grads =
        block.k.defined() ? visit(std::exchange(block, {}), step.incoming) : KeysAndValues();
    if (s == 0) {
      total = std::move(grads);
    } else if (returns) {
      collect(steps_[s - 1]);
      returning = {*group_, grads, step.source, total, step.outgoing.size(), step.target};
    }
    block = coming.finish();
  }
  collect(steps_.back());
  return total;
}

}  // namespace

std::unique_ptr<Ring> direct_ring(const AttentionSchedule& schedule, const Visibility& visibility) {
  return std::make_unique<DirectRing>(schedule, visibility);
}

}  // namespace tessera::detail
