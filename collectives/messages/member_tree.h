#pragma once

#include <cstdint>
#include <vector>

#include "tessera/base/small_vector.h"

namespace tessera::detail {

/// A group's members as the leaves of a tree. The lower levels join the members of each host, first
/// by eights and then by fours, and the upper ones join the hosts by fours. The nodes of a level
/// are as even as their host allows.
///
/// Members on the hosts {a, b, a, b, a} give two levels: ((0 2 4) (1 3)). Every reduction groups
/// its terms as these brackets do, whatever its size and algorithm.
class MemberTree {
 public:
  /// Level l joins the nodes of height l into those of height l + 1. Leaves have height 0.
  struct Level {
    /// For each node that it makes, and one past the last.
    std::vector<int> first_child;
    /// The most children that a node has.
    int radix;
    bool crosses_hosts;
  };
  /// A child at each level, the lowest first. Where a node has fewer children, it wraps around.
  using Path = SmallVector<int>;
  /// Consecutive nodes of one height.
  struct Range {
    int begin;
    int end;
  };
  /// A member, and its path as a number whose leading digit is that of the lowest level.
  struct Numbered {
    int64_t path;
    int member;
  };

  explicit MemberTree(const std::vector<int>& host_of_member);

  int size() const { return static_cast<int>(members_.size()); }
  int depth() const { return static_cast<int>(levels_.size()); }
  const Level& level(int index) const { return levels_[index]; }

  int member_at(int leaf) const { return members_[leaf]; }
  /// The nodes above `member` by height, from its leaf to the root.
  SmallVector<int> ancestors(int member) const;
  Path path_to(int member) const;
  Range children(int height, int node) const;
  Range leaves(int height, int node) const;
  /// The member that `path` leads to from a node.
  int follow(const Path& path, int height, int node) const;

  /// All members in the order of their numbers. Only the rank's own thread may ask.
  const std::vector<Numbered>& by_path() const;

 private:
  /// Adds a level that joins up to `most` nodes within each of `runs`, and shortens those.
  void add_level(std::vector<int>& runs, int most, bool crosses_hosts);

  /// By leaf.
  std::vector<int> members_;
  std::vector<Level> levels_;
  mutable std::vector<Numbered> by_path_;
};

}  // namespace tessera::detail
