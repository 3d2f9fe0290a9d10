#include "tessera/collectives/world.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "tessera/base/detail/hash.h"
#include "tessera/base/rank_context.h"
#include "tessera/collectives/detail/backend.h"
#include "tessera/collectives/detail/rank_list.h"

namespace tessera {

namespace {

std::shared_ptr<const detail::HostGrid> host_grid(const std::vector<int>& ranks,
                                                  const detail::Backend& backend) {
  std::map<int, size_t> rows;
  detail::HostGrid grid;
  for (int member = 0; member < std::ssize(ranks); ++member) {
    const auto [row, is_new] = rows.try_emplace(backend.host_of(ranks[member]), grid.size());
    (is_new ? grid.emplace_back() : grid[row->second]).push_back(member);
  }
  const auto is_like_first = [&](const auto& row) { return row.size() == grid[0].size(); };
  if (grid.size() < 2 || grid[0].size() < 2 || !std::ranges::all_of(grid, is_like_first)) {
    return nullptr;
  }
  return std::make_shared<const detail::HostGrid>(std::move(grid));
}

}  // namespace

struct World::State {
  std::shared_ptr<detail::Backend> backend;
  std::map<std::vector<int>, std::shared_ptr<detail::Group>> groups = {};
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
  if (!state_->everyone) {
    std::vector<int> ranks(size());
    std::iota(ranks.begin(), ranks.end(), 0);
    state_->everyone = group(ranks).group_;
  }
  return Communicator(state_->everyone);
}

Communicator World::group(const std::vector<int>& ranks) const {
  if (const auto known = state_->groups.find(ranks); known != state_->groups.end()) {
    return Communicator(known->second);
  }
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
      .id = detail::mix_all(0, ranks),
      .hosts = host_grid(ranks, *state_->backend),
  });
  state_->groups.emplace(ranks, made);
  return Communicator(made);
}

FlightRecorder World::flight_recorder() const { return FlightRecorder(state_->backend); }

}  // namespace tessera
