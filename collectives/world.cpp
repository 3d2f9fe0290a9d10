#include "tessera/collectives/world.h"

#include <algorithm>
#include <numeric>

#include "tessera/base/detail/hash.h"
#include "tessera/base/detail/weak_table.h"
#include "tessera/base/rank_context.h"
#include "tessera/collectives/detail/backend.h"
#include "tessera/collectives/detail/rank_list.h"
#include "tessera/collectives/detail/trial_world.h"

namespace tessera {

struct World::State {
  std::shared_ptr<detail::Backend> backend;
  detail::WeakTable<detail::Group> groups = {};
  std::shared_ptr<detail::Group::Queues> queues = std::make_shared<detail::Group::Queues>();
  std::shared_ptr<detail::Group> everyone = {};
};

World::World(std::shared_ptr<detail::Backend> backend)
    : state_(std::make_shared<State>(State{std::move(backend)})) {}

int World::rank() const { return state_->backend->rank(); }

int World::size() const { return state_->backend->size(); }

bool World::is_dry_run() const { return RankContext::current().is_dry_run; }

int World::host_of(int rank) const {
  if (rank < 0 || rank >= size()) {
    detail::fail("host_of: there is no rank {} in a world of {}", rank, size());
  }
  return state_->backend->host_of(rank);
}

Communicator World::communicator() const {
  detail::refuse_outside_trial("a collective", *this);
  if (!state_->everyone) {
    std::vector<int> ranks(size());
    std::iota(ranks.begin(), ranks.end(), 0);
    state_->everyone = group(ranks).group_;
  }
  return Communicator(state_->everyone);
}

Communicator World::group(const std::vector<int>& ranks) const {
  detail::refuse_outside_trial("a collective", *this);
  const uint64_t id = detail::mix_all(0, ranks);
  const auto has_ranks = [&](const detail::Group& group) { return *group.ranks == ranks; };
  if (auto known = state_->groups.find(id, has_ranks)) return Communicator(std::move(known));
  detail::check_ranks("group", ranks, size());
  const auto own = std::ranges::find(ranks, rank());
  if (own == ranks.end()) {
    detail::fail("group: rank {} is not one of {}; only members may ask for a group", rank(),
                 detail::describe_ranks(ranks));
  }
  const auto made = std::make_shared<detail::Group>(detail::Group{
      .backend = state_->backend,
      .ranks = std::make_shared<const std::vector<int>>(ranks),
      .rank = static_cast<int>(own - ranks.begin()),
      .id = id,
      .queues = state_->queues,
  });
  state_->groups.add(id, made);
  return Communicator(made);
}

FlightRecorder World::flight_recorder() const { return FlightRecorder(state_->backend); }

}  // namespace tessera
