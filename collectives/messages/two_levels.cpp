#include "tessera/collectives/messages/two_levels.h"

#include <algorithm>

#include <range/v3/view/zip.hpp>

namespace tessera::detail {
namespace {

/// A member's view of the grid.
struct GridPosition {
  GridPosition(const HostGrid& hosts, int rank) {
    for (const std::vector<int>& row : hosts) {
      const auto own = std::ranges::find(row, rank);
      if (own == row.end()) continue;
      neighbours = row;
      column = own - row.begin();
    }
    for (const std::vector<int>& row : hosts) counterparts.push_back(row[column]);
  }

  size_t column = 0;
  /// Both include the member itself.
  std::vector<int> neighbours;
  std::vector<int> counterparts;
};

/// A member that has no piece gets an empty region.
std::vector<Region> by_member(const std::vector<Piece>& pieces, const HostGrid& hosts) {
  std::vector<Region> regions(hosts.size() * hosts[0].size());
  for (const Piece& piece : pieces) regions[piece.peer] = piece.region;
  return regions;
}

void add(std::vector<Piece>& pieces, int peer, const Region& region, int rank) {
  if (peer != rank && region.numel() > 0) pieces.push_back({peer, region});
}

void add_reduction(Phase& phase, const Region& own, const Region& target,
                   const std::vector<int>& members, int rank) {
  if (target.numel() == 0) return;
  phase.reduction = {own, target};
  for (const int member : members) add(phase.receives, member, target, rank);
}

}  // namespace

std::vector<Phase> reduce_in_two_levels(const std::vector<Piece>& terms, const Region& target,
                                        const HostGrid& hosts, int rank) {
  const GridPosition self(hosts, rank);
  const std::vector<Region> term_for = by_member(terms, hosts);
  std::vector<Phase> phases;
  Phase across;
  // A phase has one reduction, so there is one for each host that the terms are meant for.
  for (const std::vector<int>& owners : hosts) {
    Phase& within = phases.emplace_back();
    for (const auto& [neighbour, owner] : ranges::views::zip(self.neighbours, owners)) {
      add(within.sends, neighbour, term_for[owner], rank);
    }
    const int owner = owners[self.column];
    const Region& term = term_for[owner];
    const Region host_sum(
        Tensor::empty({term.numel()}, term.tensor().dtype(), term.tensor().device()));
    add_reduction(within, term, host_sum, self.neighbours, rank);
    add(across.sends, owner, host_sum, rank);
    if (owner == rank) add_reduction(across, host_sum, target, self.counterparts, rank);
  }
  phases.push_back(std::move(across));
  return phases;
}

std::vector<Phase> gather_in_two_levels(const Region& own, const std::vector<Piece>& places,
                                        const HostGrid& hosts, int rank) {
  const GridPosition self(hosts, rank);
  std::vector<Region> data_of = by_member(places, hosts);
  data_of[rank] = own;
  std::vector<Phase> phases(1);
  for (const int counterpart : self.counterparts) {
    add(phases[0].sends, counterpart, own, rank);
    add(phases[0].receives, counterpart, data_of[counterpart], rank);
  }
  for (const std::vector<int>& owners : hosts) {
    Phase& within = phases.emplace_back();
    for (const auto& [neighbour, owner] : ranges::views::zip(self.neighbours, owners)) {
      add(within.sends, neighbour, data_of[owners[self.column]], rank);
      add(within.receives, neighbour, data_of[owner], rank);
    }
  }
  return phases;
}

}  // namespace tessera::detail
