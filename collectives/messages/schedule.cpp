#include "tessera/collectives/messages/schedule.h"

#include <algorithm>
#include <numeric>

#include "tessera/collectives/messages/bundles.h"
#include "tessera/collectives/messages/choice.h"
#include "tessera/collectives/messages/halving.h"

namespace tessera::detail {
namespace {

/// Reduces all members' terms, the rank's `own` among them, into `result`.
void add_direct_reduction(Phase& phase, Region&& own, Tensor&& result, int rank, int size) {
  phase.reductions.reserve(1);
  const Region& target =
      phase.reductions.emplace_back(std::move(own), Region(std::move(result)), 0, size, rank)
          .target;
  phase.receives.reserve(size - 1);
  for (int member = 0; member < size; ++member) {
    if (member != rank) phase.receives.emplace_back(member, target);
  }
}

Phases direct_phases(Collective& collective, int rank, int size) {
  const Description& description = collective.description;
  Phases phases(1);
  Phase& phase = phases[0];
  phase.dtype = description.dtype;
  phase.width = description.is_pairwise() ? 1 : std::max(size - 1, 1);
  phase.sends = std::move(collective.sends);
  phase.receives = std::move(collective.receives);
  if (description.kind == CollectiveKind::all_reduce) {
    Region term(std::move(collective.input));
    phase.sends.reserve(size - 1);
    for (int member = 0; member < size; ++member) {
      if (member != rank) phase.sends.emplace_back(member, term);
    }
    add_direct_reduction(phase, std::move(term), std::move(collective.result), rank, size);
  } else if (description.reduces()) {
    const auto own = std::ranges::find(phase.sends, rank, &Piece::peer);
    if (own == phase.sends.end()) return phases;
    add_direct_reduction(phase, std::move(own->region), std::move(collective.result), rank, size);
    phase.sends.erase(own);
  }
  return phases;
}

/// A member that has no piece gets an empty region.
std::vector<Region> by_member(std::vector<Piece>& pieces, int size) {
  std::vector<Region> regions(size);
  for (Piece& piece : pieces) regions[piece.peer] = std::move(piece.region);
  return regions;
}

/// The root's pieces for or from all the others, or another member's one piece with the root.
std::vector<Region> rooted_regions(std::vector<Piece>& of_root, std::vector<Piece>& of_others,
                                   int rank, int size) {
  std::vector<Region> regions = by_member(of_root, size);
  if (!of_others.empty()) regions[rank] = std::move(of_others[0].region);
  return regions;
}

Phases tree_all_gather(Collective& collective, Algorithm algorithm, const MemberTree& tree,
                       int rank) {
  const Tensor& result = collective.result;
  const std::vector<Region> places =
      rooted_regions(collective.receives, collective.sends, rank, tree.size());
  if (algorithm == Algorithm::halving) return doubling_all_gather(tree, rank, places, result);
  std::vector<int64_t> counts(places.size());
  std::ranges::transform(places, counts.begin(), &Region::numel);
  Phases phases = bundled_transfer(tree, rank, 0, true, counts, places, result);
  std::ranges::move(halving_broadcast(tree, rank, 0, result), std::back_inserter(phases));
  return phases;
}

Phases tree_phases(Collective& collective, Algorithm algorithm, const MemberTree& tree, int rank) {
  const Description& description = collective.description;
  const Tensor& result = collective.result;
  const int root = description.root;
  switch (description.kind) {
    case CollectiveKind::all_reduce:
      return halving_all_reduce(tree, rank, collective.input.contiguous(), result, description.op);
    case CollectiveKind::reduce:
      return halving_reduce(tree, rank, root, collective.sends[0].region.tensor().contiguous(),
                            result, description.op);
    case CollectiveKind::reduce_scatter:
      return halving_reduce_scatter(tree, rank, by_member(collective.sends, tree.size()), result,
                                    description.op);
    case CollectiveKind::broadcast:
      return halving_broadcast(tree, rank, root, result);
    case CollectiveKind::all_gather:
      return tree_all_gather(collective, algorithm, tree, rank);
    default:
      break;
  }
  const bool gathers = description.kind == CollectiveKind::gather;
  const Tensor own = collective.sends.empty() ? Tensor() : collective.sends[0].region.tensor();
  if (!gathers) std::swap(collective.sends, collective.receives);
  return bundled_transfer(tree, rank, root, gathers, collective.counts,
                          rooted_regions(collective.receives, collective.sends, rank, tree.size()),
                          result.defined() ? result : own);
}

void add_if_absent(std::vector<Piece>& pieces, int peer) {
  const auto is_peer = [peer](const Piece& piece) { return piece.peer == peer; };
  if (std::ranges::none_of(pieces, is_peer)) {
    pieces.emplace_back(peer, Region());
  }
}

Phases phases_on(const MemberTree& tree, Collective& collective, int rank) {
  const CollectiveKind kind = collective.description.kind;
  const bool lacks_counts = collective.counts.empty() &&
                            (kind == CollectiveKind::gather || kind == CollectiveKind::scatter);
  const Algorithm algorithm =
      lacks_counts ? Algorithm::direct : choose_algorithm(kind, tree, collective.whole_bytes());
  return algorithm == Algorithm::direct ? direct_phases(collective, rank, tree.size())
                                        : tree_phases(collective, algorithm, tree, rank);
}

}  // namespace

Phases schedule(Collective&& collective, const Ticket& ticket) {
  const int rank = ticket.rank;
  const auto size = static_cast<int>(ticket.ranks->size());
  if (collective.is_pairwise()) return direct_phases(collective, rank, size);
  CollectiveKind& kind = collective.description.kind;
  if (kind == CollectiveKind::barrier || kind == CollectiveKind::exit) {
    kind = CollectiveKind::all_reduce;
    collective.input = Tensor::zeros({}, DType::uint8);
    collective.result = Tensor::empty({}, DType::uint8);
  }
  Phases phases = ticket.tree ? phases_on(*ticket.tree, collective, rank)
                              : phases_on(MemberTree(std::vector<int>(size)), collective, rank);
  std::vector<Copy>& copies = phases[0].copies;
  copies.insert(copies.begin(), collective.copies.begin(), collective.copies.end());
  if (size > 1) {
    // In this direction a host's first member, which small data passes through, waits for no other
    // host before it sends.
    add_if_absent(phases[0].sends, (rank + size - 1) % size);
    add_if_absent(phases[0].receives, (rank + 1) % size);
  }
  return phases;
}

}  // namespace tessera::detail
