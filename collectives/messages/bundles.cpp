#include "tessera/collectives/messages/bundles.h"

#include <algorithm>

namespace tessera::detail {
namespace {

Phases bundled_gather(const MemberTree& tree, int rank, int root,
                      const std::vector<int64_t>& counts, const std::vector<Region>& regions,
                      const Tensor& like) {
  const MemberTree::Path path = tree.path_to(root);
  const SmallVector<int> nodes = tree.ancestors(rank);
  int top = 0;
  while (top < tree.depth() && tree.follow(path, top + 1, nodes[top + 1]) == rank) ++top;

  const MemberTree::Range own = tree.leaves(top, nodes[top]);
  std::vector<int64_t> starts = {0};
  for (int leaf = own.begin; leaf < own.end; ++leaf) {
    const int member = tree.member_at(leaf);
    starts.push_back(starts.back() + (member == root ? 0 : counts[member]));
  }
  const Tensor bundle = Tensor::empty({starts.back()}, like.dtype(), like.device());
  const auto part = [&](MemberTree::Range leaves) {
    const int64_t first = starts[leaves.begin - own.begin];
    return Region(bundle, first, starts[leaves.end - own.begin] - first);
  };

  // The first and the last phase only copy.
  Phases phases(tree.depth() + 2, Phase{like.dtype()});
  for (int level = 0; level < top; ++level) {
    const MemberTree::Range children = tree.children(level + 1, nodes[level + 1]);
    for (int node = children.begin; node < children.end; ++node) {
      if (node == nodes[level]) continue;
      phases[level + 1].receives.push_back(
          {tree.follow(path, level, node), part(tree.leaves(level, node))});
    }
  }
  if (rank != root) {
    phases.front().copies.push_back({regions[rank], part({nodes[0], nodes[0] + 1})});
    phases[top + 1].sends.push_back({tree.follow(path, top + 1, nodes[top + 1]), part(own)});
    return phases;
  }
  for (int leaf = own.begin; leaf < own.end; ++leaf) {
    const int member = tree.member_at(leaf);
    if (member != root) phases.back().copies.push_back({part({leaf, leaf + 1}), regions[member]});
  }
  return phases;
}

}  // namespace

Phases bundled_transfer(const MemberTree& tree, int rank, int root, bool gathers,
                        const std::vector<int64_t>& counts, const std::vector<Region>& regions,
                        const Tensor& like) {
  Phases phases = bundled_gather(tree, rank, root, counts, regions, like);
  if (!gathers) {
    std::ranges::reverse(phases);
    for (Phase& phase : phases) {
      std::swap(phase.sends, phase.receives);
      for (Copy& copy : phase.copies) std::swap(copy.from, copy.to);
    }
  }
  // The first phase always has messages, so one that only copied would cost a round.
  phases[1].copies = std::move(phases[0].copies);
  phases.erase(phases.begin());
  return phases;
}

}  // namespace tessera::detail
