// A block sheds the keys that no later rank sees, and its gradients gain those that each rank has
// seen, until the last step brings them back to the owner. With a window of 4 on chunks of 10, rank
// 0's block goes to rank 1 as the keys 7:10 and no further, and their gradients go on from there
// round the ring.

#include "tessera/context_parallel/detail/ring.h"
#include "tessera/mesh/detail/mesh_state.h"

namespace tessera::detail {
namespace {

Runs unite(const Runs& a, const Runs& b) {
  std::vector<Run> runs(a.begin(), a.end());
  runs.insert(runs.end(), b.begin(), b.end());
  return union_of(std::move(runs));
}

class RelayRing final : public Ring {
 public:
  RelayRing(const AttentionSchedule& schedule, const Visibility& visibility);

 private:
  /// The global positions of some keys of the block that is at this rank in a step.
  struct Step {
    /// Those that arrive, those that this rank sees, and those that go on.
    Runs held;
    Runs seen;
    Runs passed_on;
    /// Those whose gradients arrive, and those whose gradients go on.
    Runs summed_before = {};
    Runs summed = {};
  };
  struct Transfer {
    KeysAndValues wait() { return {k.wait(), v.wait()}; }

    Work k = Work();
    Work v = Work();
  };

  KeysAndValues go_round(const KeysAndValues& own, const Visit& visit, bool returns) const override;
  /// Sends `leaving` to the next rank, and receives so many keys of the same kind.
  Transfer pass_on(const KeysAndValues& leaving, int64_t arriving) const;

  Communicator group_;
  std::vector<int> next_ranks_;
  std::vector<Step> steps_;
  /// The own keys whose gradients come back.
  Runs returning_;
};

RelayRing::RelayRing(const AttentionSchedule& schedule, const Visibility& visibility)
    : group_(schedule.mesh.communicator(schedule.working.ring_dims())) {
  const Arrangement& working = schedule.working;
  const std::vector<Coordinate> members = members_of(schedule);
  const int size = group_.size();
  const auto member = [&](int offset) { return members[(group_.rank() + size + offset) % size]; };
  const auto seen_by = [&](int offset) {
    return visibility.keys_seen_by(working.queries.indices(member(offset)));
  };
  // What any of the i ranks after this one sees, and any of the i before it.
  std::vector<Runs> after(size);
  std::vector<Runs> before(size);
  for (int i = 1; i < size; ++i) {
    after[i] = unite(after[i - 1], seen_by(i));
    before[i] = unite(before[i - 1], seen_by(-i));
  }
  const Runs seen_here = seen_by(0);
  for (int s = 0; s < size; ++s) {
    next_ranks_.push_back((s + 1) % size);
    const Runs keys = working.keys.indices(member(-s));
    const Runs seen = s == 0 ? keys : intersect(keys, seen_here);
    const Runs passed_on = intersect(keys, after[size - 1 - s]);
    Step& step = steps_.emplace_back(Step{unite(seen, passed_on), seen, passed_on});
    if (s == 0) continue;
    step.summed_before = intersect(keys, before[s - 1]);
    step.summed = unite(step.summed_before, seen);
  }
  returning_ = intersect(steps_[0].held, before.back());
}

RelayRing::Transfer RelayRing::pass_on(const KeysAndValues& leaving, int64_t arriving) const {
  const auto pass = [&](const Tensor& x) {
    Shape shape = x.shape();
    shape[kKeys] = arriving;
    return group_.permute(x, next_ranks_, shape);
  };
  return {pass(leaving.k), pass(leaving.v)};
}

KeysAndValues RelayRing::go_round(const KeysAndValues& own, const Visit& visit,
                                  bool returns) const {
  const auto zeros = [](const Tensor& like, const Runs& keys) {
    Shape shape = like.shape();
    shape[kKeys] = keys.size();
    return Tensor::zeros(shape, like.dtype(), like.device());
  };
  KeysAndValues block = own;
  KeysAndValues total;
  Transfer gradients;
  for (size_t s = 0; s < steps_.size(); ++s) {
    const Step& step = steps_[s];
    const bool is_last = s + 1 == steps_.size();
    Transfer coming;
    if (!is_last)
      coming = pass_on(part_of(block, step.held.positions_of(step.passed_on)),
                       steps_[s + 1].held.size());
    KeysAndValues terms;
    if (s == 0 || !step.seen.empty())
      terms = visit(part_of(block, step.held.positions_of(step.seen)), step.seen);
    if (s == 0) {
      total = std::move(terms);
    } else if (returns) {
      KeysAndValues sums = terms;
      if (step.seen != step.summed || step.seen.empty()) {
        sums = {zeros(total.k, step.summed), zeros(total.v, step.summed)};
        add_at(sums, step.summed.positions_of(step.seen), terms);
      }
      add_at(sums, step.summed.positions_of(step.summed_before), gradients.wait());
      gradients = pass_on(sums, is_last ? returning_.size() : steps_[s + 1].summed_before.size());
    }
    block = coming.wait();
  }
  if (returns) add_at(total, steps_[0].held.positions_of(returning_), gradients.wait());
  return total;
}

}  // namespace

std::unique_ptr<Ring> relay_ring(const AttentionSchedule& schedule, const Visibility& visibility) {
  if (schedule.working.ring_dims().empty() || !schedule.mesh.is_member())
    return direct_ring(schedule, visibility);
  return std::make_unique<RelayRing>(schedule, visibility);
}

}  // namespace tessera::detail
