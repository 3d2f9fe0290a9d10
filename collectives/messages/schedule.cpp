#include "tessera/collectives/messages/schedule.h"

#include <algorithm>

#include "tessera/collectives/messages/two_levels.h"

namespace tessera::detail {
namespace {

/// Smaller shares are not worth a message of their own.
constexpr int64_t kSmallestShare = int64_t{32} << 10;
/// In larger groups, small data goes through one member, not from each to each.
constexpr int kMostDirect = 4;

/// A tensor divided among the first few members of a group, counted from `first`.
class Shares {
 public:
  Shares(const Tensor& x, int size, int first = 0)
      : count_(x.numel()),
        size_(size),
        first_(first),
        owners_(static_cast<int>(std::clamp<int64_t>(x.nbytes() / kSmallestShare, 1, size))) {}

  bool owns(int member) const { return place(member) < owners_; }

  Region of(const Tensor& x, int member) const {
    const int64_t each = ceil_div(count_, owners_);
    const int64_t begin = std::min(count_, place(member) * each);
    return {x, begin, std::min(each, count_ - begin)};
  }

  /// Each owner sends its share of `x` to all but `holder`, which has everything already.
  Phase spread(const Tensor& x, int rank, int holder = -1) const {
    Phase phase;
    if (owns(rank)) phase.sends.reserve(size_ - 1);
    for (int member = 0; member < size_; ++member) {
      if (member == rank) continue;
      if (owns(rank) && member != holder) phase.sends.push_back({member, of(x, rank)});
      if (owns(member) && rank != holder) phase.receives.push_back({member, of(x, member)});
    }
    return phase;
  }

 private:
  int place(int member) const { return (member - first_ + size_) % size_; }

  int64_t count_;
  int size_;
  int first_;
  int owners_;
};

/// Sends `terms` to their owners, and reduces the rank's own into `target`.
Phase reducing(std::vector<Piece> terms, const Region& target, int rank, int size) {
  Phase phase;
  for (Piece& term : terms) {
    if (term.peer == rank) {
      phase.reduction = {std::move(term.region), target};
    } else {
      phase.sends.push_back(std::move(term));
    }
  }
  if (phase.reduction) phase.receives.reserve(size - 1);
  for (int member = 0; phase.reduction && member < size; ++member) {
    if (member != rank) phase.receives.push_back({member, target});
  }
  return phase;
}

std::vector<Phase> all_reduce(const Tensor& input, const Tensor& result, int rank, int size) {
  std::vector<Phase> phases;
  phases.reserve(2);
  std::vector<Piece> terms;
  // One round in which all reduce everything: for two members it moves no more than two rounds.
  if (size <= 2 || (size <= kMostDirect && input.nbytes() * size <= kSmallestShare)) {
    terms.reserve(size);
    for (int member = 0; member < size; ++member) terms.push_back({member, Region(input)});
    phases.push_back(reducing(std::move(terms), Region(result), rank, size));
    return phases;
  }
  const Tensor dense = input.contiguous();
  const Shares shares(dense, size);
  for (int member = 0; member < size && shares.owns(member); ++member) {
    terms.push_back({member, shares.of(dense, member)});
  }
  phases.push_back(reducing(std::move(terms), shares.of(result, rank), rank, size));
  phases.push_back(shares.spread(result, rank));
  return phases;
}

/// The root deals out shares, which their owners pass on, so that it sends everything only twice.
std::vector<Phase> broadcast(const Tensor& x, int root, int rank, int size) {
  const Shares shares(x, size, root);
  Phase deal;
  for (int member = 0; member < size; ++member) {
    if (member == root || !shares.owns(member)) continue;
    if (rank == root) deal.sends.push_back({member, shares.of(x, member)});
    if (rank == member) deal.receives.push_back({root, shares.of(x, member)});
  }
  return {std::move(deal), shares.spread(x, rank, root)};
}

std::vector<Phase> all_gather(Collective& collective, int rank, int size) {
  Phase gather{std::move(collective.sends), std::move(collective.receives), {}};
  std::vector<Phase> phases;
  if (size <= kMostDirect || collective.result.nbytes() > kSmallestShare) {
    phases.push_back(std::move(gather));
    return phases;
  }
  Phase& to_first = phases.emplace_back();
  for (Piece& piece : gather.sends) {
    if (piece.peer == 0) to_first.sends.push_back(std::move(piece));
  }
  if (rank == 0) to_first.receives = std::move(gather.receives);
  phases.push_back(Shares(collective.result, size).spread(collective.result, rank));
  return phases;
}

/// The phases over `hosts`, or none where one level is as good.
std::vector<Phase> in_two_levels(const Collective& collective, const HostGrid& hosts, int rank,
                                 int size) {
  const DType dtype = collective.description.dtype;
  const Tensor& result = collective.result;
  const auto is_large = [&](int64_t count) {
    return count * item_size(dtype) >= kSmallestShare * size;
  };
  if (collective.description.kind == CollectiveKind::all_gather && is_large(result.numel())) {
    const Region own = collective.sends.empty() ? Region() : collective.sends[0].region;
    return gather_in_two_levels(own, collective.receives, hosts, rank);
  }
  // A host's sum of a half type would be rounded, and those are rounded only once.
  if (is_half(dtype)) return {};
  if (collective.description.kind == CollectiveKind::reduce_scatter) {
    int64_t count = 0;
    for (const Piece& term : collective.sends) count += term.region.numel();
    if (is_large(count)) return reduce_in_two_levels(collective.sends, Region(result), hosts, rank);
  }
  if (collective.description.kind != CollectiveKind::all_reduce || !is_large(result.numel())) {
    return {};
  }
  const Tensor dense = collective.input.contiguous();
  const Shares shares(dense, size);
  std::vector<Piece> terms;
  std::vector<Piece> sums;
  for (int member = 0; member < size; ++member) {
    terms.push_back({member, shares.of(dense, member)});
    sums.push_back({member, shares.of(result, member)});
  }
  std::vector<Phase> phases = reduce_in_two_levels(terms, sums[rank].region, hosts, rank);
  for (Phase& phase : gather_in_two_levels(sums[rank].region, sums, hosts, rank)) {
    phases.push_back(std::move(phase));
  }
  return phases;
}

std::vector<Phase> phases_of(Collective& collective, int rank, int size) {
  switch (collective.description.kind) {
    case CollectiveKind::all_reduce:
      return all_reduce(collective.input, collective.result, rank, size);
    case CollectiveKind::broadcast:
      return broadcast(collective.result, collective.description.root, rank, size);
    case CollectiveKind::all_gather:
      return all_gather(collective, rank, size);
    case CollectiveKind::barrier:
    case CollectiveKind::exit:
      return all_reduce(Tensor::zeros({}, DType::uint8), Tensor::empty({}, DType::uint8), rank,
                        size);
    case CollectiveKind::reduce:
    case CollectiveKind::reduce_scatter:
      return {reducing(std::move(collective.sends), Region(collective.result), rank, size)};
    default:
      return {Phase{std::move(collective.sends), std::move(collective.receives), {}}};
  }
}

void add_if_absent(std::vector<Piece>& pieces, int peer) {
  const auto is_peer = [peer](const Piece& piece) { return piece.peer == peer; };
  if (std::ranges::none_of(pieces, is_peer)) {
    pieces.push_back({peer, Region()});
  }
}

}  // namespace

std::vector<Phase> schedule(Collective&& collective, const Ticket& ticket) {
  const int rank = ticket.rank;
  const auto size = static_cast<int>(ticket.ranks->size());
  std::vector<Phase> phases;
  if (ticket.hosts) phases = in_two_levels(collective, *ticket.hosts, rank, size);
  if (phases.empty()) phases = phases_of(collective, rank, size);
  if (size > 1 && !collective.is_pairwise()) {
    add_if_absent(phases[0].sends, (rank + 1) % size);
    add_if_absent(phases[0].receives, (rank + size - 1) % size);
  }
  return phases;
}

}  // namespace tessera::detail
