#include "tessera/collectives/world.h"

#include <map>
#include <numeric>

#include "tessera/base/detail/hash.h"
#include "tessera/collectives/detail/backend.h"
#include "tessera/collectives/detail/rank_list.h"

namespace tessera {

struct World::State {
  std::shared_ptr<detail::Backend> backend;
  std::map<std::vector<int>, std::shared_ptr<detail::Group>> groups;
};

World::World(std::shared_ptr<detail::Backend> backend)
    : state_(std::make_shared<State>(State{std::move(backend), {}})) {}

int World::rank() const { return state_->backend->rank(); }

int World::size() const { return state_->backend->size(); }

int World::host_of(int rank) const {
  if (rank < 0 || rank >= size()) {
    detail::fail("host_of: there is no rank {} in a world of {}", rank, size());
  }
  return state_->backend->host_of(rank);
}

Communicator World::communicator() const {
  std::vector<int> ranks(size());
  std::iota(ranks.begin(), ranks.end(), 0);
  return group(ranks);
}

Communicator World::group(const std::vector<int>& ranks) const {
  if (const auto known = state_->groups.find(ranks); known != state_->groups.end()) {
    return Communicator(known->second);
  }
  detail::check_ranks("group", ranks, size());
  const auto own = std::find(ranks.begin(), ranks.end(), rank());
  if (own == ranks.end()) {
    detail::fail("group: rank {} is not one of {}; only members may ask for a group", rank(),
                 detail::describe_ranks(ranks));
  }
  const auto made = std::make_shared<detail::Group>(detail::Group{
      .backend = state_->backend,
      .ranks = std::make_shared<const std::vector<int>>(ranks),
      .rank = static_cast<int>(own - ranks.begin()),
      .id = detail::mix_all(0, ranks),
  });
  state_->groups.emplace(ranks, made);
  return Communicator(made);
}

}  // namespace tessera
