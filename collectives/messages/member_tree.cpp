#include "tessera/collectives/messages/member_tree.h"

#include <algorithm>
#include <numeric>

namespace tessera::detail {
namespace {

/// So many members of a host exchange directly, which through shared memory takes fewest copies.
constexpr int kFirstRadix = 8;
/// Going up and down by fours takes as many rounds as doubling, with far fewer messages in all.
constexpr int kRadix = 4;

}  // namespace

MemberTree::MemberTree(const std::vector<int>& host_of_member) : members_(host_of_member.size()) {
  const auto host = [&](int member) { return host_of_member[member]; };
  std::iota(members_.begin(), members_.end(), 0);
  if (!std::ranges::is_sorted(host_of_member)) std::ranges::stable_sort(members_, {}, host);
  std::vector<int> on_hosts;
  for (int leaf = 0; leaf < size(); ++leaf) {
    if (leaf == 0 || host(members_[leaf]) != host(members_[leaf - 1])) on_hosts.push_back(0);
    ++on_hosts.back();
  }
  while (std::ranges::max(on_hosts) > 1) {
    add_level(on_hosts, levels_.empty() ? kFirstRadix : kRadix, false);
  }
  std::vector<int> hosts = {static_cast<int>(on_hosts.size())};
  while (hosts[0] > 1) add_level(hosts, kRadix, true);
}

void MemberTree::add_level(std::vector<int>& runs, int most, bool crosses_hosts) {
  Level& level = levels_.emplace_back(Level{{0}, 1, crosses_hosts});
  for (int& run : runs) {
    const int nodes = (run + most - 1) / most;
    for (int node = 0; node < nodes; ++node) {
      const int children = run / nodes + (node < run % nodes ? 1 : 0);
      level.first_child.push_back(level.first_child.back() + children);
      level.radix = std::max(level.radix, children);
    }
    run = nodes;
  }
}

SmallVector<int> MemberTree::ancestors(int member) const {
  const auto leaf =
      members_[member] == member ? member : std::ranges::find(members_, member) - members_.begin();
  SmallVector<int> nodes = {static_cast<int>(leaf)};
  for (const Level& level : levels_) {
    const auto next = std::ranges::upper_bound(level.first_child, nodes.back());
    nodes.push_back(static_cast<int>(next - level.first_child.begin()) - 1);
  }
  return nodes;
}

MemberTree::Path MemberTree::path_to(int member) const {
  const SmallVector<int> nodes = ancestors(member);
  Path path;
  for (int height = 0; height < depth(); ++height) {
    path.push_back(nodes[height] - children(height + 1, nodes[height + 1]).begin);
  }
  return path;
}

MemberTree::Range MemberTree::children(int height, int node) const {
  const std::vector<int>& first = levels_[height - 1].first_child;
  return {first[node], first[node + 1]};
}

MemberTree::Range MemberTree::leaves(int height, int node) const {
  Range range{node, node + 1};
  while (height-- > 0) {
    const std::vector<int>& first = levels_[height].first_child;
    range = {first[range.begin], first[range.end]};
  }
  return range;
}

int MemberTree::follow(const Path& path, int height, int node) const {
  for (; height > 0; --height) {
    const Range below = children(height, node);
    node = below.begin + path[height - 1] % (below.end - below.begin);
  }
  return members_[node];
}

const std::vector<MemberTree::Numbered>& MemberTree::by_path() const {
  if (!by_path_.empty()) return by_path_;
  std::vector<int64_t> paths = {0};
  int64_t weight = 1;
  for (int height = depth(); height > 0; --height) {
    std::vector<int64_t> below;
    for (int node = 0; node < std::ssize(paths); ++node) {
      const Range range = children(height, node);
      for (int child = 0; child < range.end - range.begin; ++child) {
        below.push_back(paths[node] + child * weight);
      }
    }
    paths = std::move(below);
    weight *= levels_[height - 1].radix;
  }
  for (int leaf = 0; leaf < size(); ++leaf) by_path_.push_back({paths[leaf], members_[leaf]});
  std::ranges::sort(by_path_, {}, &Numbered::path);
  return by_path_;
}

}  // namespace tessera::detail
