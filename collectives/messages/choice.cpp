#include "tessera/collectives/messages/choice.h"

#include <algorithm>

namespace tessera::detail {
namespace {

/// In larger groups, small data goes through one member, not from each to each.
constexpr int kMostDirect = 4;
/// Copying a piece up to this size at each level costs the root less than a message for it.
constexpr int64_t kLargestBundled = 1024;

/// The way up of `bytes` that each member holds a part of.
std::vector<Hop> gathering_hops(const MemberTree& tree, double bytes) {
  std::vector<Hop> hops(tree.depth());
  for (int index = tree.depth(); index-- > 0;) {
    const MemberTree::Level& level = tree.level(index);
    bytes /= level.radix;
    hops[index] = {level.crosses_hosts, bytes * (level.radix - 1)};
  }
  return hops;
}

}  // namespace

bool all_reduce_in_one_round(int members, int64_t bytes) {
  // For two members it moves no more than two rounds.
  return members <= 2 || (members <= kMostDirect && bytes * members <= kSmallestShare);
}

Algorithm choose_algorithm(CollectiveKind kind, const MemberTree& tree, int64_t bytes) {
  const bool is_flat = tree.depth() <= 1;
  switch (kind) {
    case CollectiveKind::all_reduce:
    case CollectiveKind::barrier:
    case CollectiveKind::exit:
      return is_flat && all_reduce_in_one_round(tree.size(), bytes) ? Algorithm::direct
                                                                    : Algorithm::halving;
    case CollectiveKind::broadcast:
      return Algorithm::halving;
    case CollectiveKind::reduce:
    case CollectiveKind::reduce_scatter:
      return is_flat ? Algorithm::direct : Algorithm::halving;
    case CollectiveKind::all_gather:
      if (bytes > kSmallestShare) return is_flat ? Algorithm::direct : Algorithm::halving;
      return tree.size() <= kMostDirect ? Algorithm::direct : Algorithm::bundled;
    case CollectiveKind::gather:
    case CollectiveKind::scatter:
      return is_flat || bytes > kLargestBundled * tree.size() ? Algorithm::direct
                                                              : Algorithm::bundled;
    default:
      // A member of an all-to-all knows only its own counts, so all could not choose alike.
      return Algorithm::direct;
  }
}

SmallVector<int> choose_splits(const MemberTree& tree, int64_t bytes) {
  SmallVector<int> splits;
  for (int index = 0; index < tree.depth(); ++index) {
    splits.push_back(
        static_cast<int>(std::clamp<int64_t>(bytes / kSmallestShare, 1, tree.level(index).radix)));
    bytes /= splits.back();
  }
  return splits;
}

std::vector<Hop> longest_path(CollectiveKind kind, const MemberTree& tree, int64_t bytes,
                              bool has_wide_subtotals) {
  const auto whole = static_cast<double>(bytes);
  if (kind == CollectiveKind::gather || kind == CollectiveKind::scatter) {
    return gathering_hops(tree, whole);
  }
  if (tree.depth() == 0) return {};
  const bool is_bundled = choose_algorithm(kind, tree, bytes) == Algorithm::bundled;
  const bool has_shares =
      kind == CollectiveKind::reduce_scatter || (kind == CollectiveKind::all_gather && !is_bundled);
  const bool is_rooted = kind == CollectiveKind::reduce || kind == CollectiveKind::broadcast;
  const SmallVector<int> splits = choose_splits(tree, bytes);
  std::vector<Hop> up;
  std::vector<Hop> down;
  double held = whole;
  for (int index = 0; index < tree.depth(); ++index) {
    const MemberTree::Level& level = tree.level(index);
    const double width = has_wide_subtotals && index > 0 ? 2 : 1;
    const bool is_last_round = index + 1 == tree.depth() && !has_shares && !is_rooted &&
                               !is_bundled &&
                               all_reduce_in_one_round(level.radix, static_cast<int64_t>(held));
    const int split = is_last_round ? 1 : has_shares ? level.radix : splits[index];
    up.push_back({level.crosses_hosts, held / split * (level.radix - 1) * width});
    // A member that holds one of the parts lacks only the others.
    const double lacking = split == level.radix ? held - held / split : held;
    if (!is_last_round) down.push_back({level.crosses_hosts, lacking});
    held /= split;
  }
  const Hop with_root{tree.level(tree.depth() - 1).crosses_hosts, whole - held};
  if (kind == CollectiveKind::broadcast || kind == CollectiveKind::all_gather) up.clear();
  if (kind == CollectiveKind::reduce || kind == CollectiveKind::reduce_scatter) down.clear();
  if (is_bundled) up = gathering_hops(tree, whole);
  if (is_rooted && with_root.bytes > 0) up.push_back(with_root);
  up.insert(up.end(), down.rbegin(), down.rend());
  return up;
}

}  // namespace tessera::detail
