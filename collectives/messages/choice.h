#pragma once

// Which algorithm a collective takes. It depends only on what all members agree on, and both the
// schedule and the estimate of its time ask here.

#include <vector>

#include "tessera/collectives/detail/collective.h"
#include "tessera/collectives/messages/member_tree.h"

namespace tessera::detail {

/// Smaller shares are not worth a message of their own.
constexpr int64_t kSmallestShare = int64_t{32} << 10;

enum class Algorithm : uint8_t {
  /// One round, in which each member sends straight to those who need its data.
  direct,
  /// Recursive halving and doubling over the tree, which for small data just goes up and down it.
  halving,
  /// The members' pieces travel together, up the tree to one of them or down from it.
  bundled,
};

/// `bytes` are one member's terms of a reduction, or all that is broadcast, gathered or scattered.
Algorithm choose_algorithm(CollectiveKind kind, const MemberTree& tree, int64_t bytes);

/// Into how many parts each level divides a vector of `bytes`.
SmallVector<int> choose_splits(const MemberTree& tree, int64_t bytes);

/// Whether so many members should each reduce all of `bytes`, which saves a round.
bool all_reduce_in_one_round(int members, int64_t bytes);

/// Whether subtotals must travel as float32, so that the result is rounded only once.
inline bool needs_wide_subtotals(DType dtype, ReduceOp op) {
  return is_half(dtype) && op != ReduceOp::max && op != ReduceOp::min;
}

/// A phase on a collective's longest path, and what its busiest member receives.
struct Hop {
  bool crosses_hosts;
  double bytes;
};

/// Of a collective that is not direct, taking its shares and the nodes of each level to be even.
std::vector<Hop> longest_path(CollectiveKind kind, const MemberTree& tree, int64_t bytes,
                              bool has_wide_subtotals);

}  // namespace tessera::detail
