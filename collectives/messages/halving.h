#pragma once

// Recursive halving and doubling over a tree of members, with a radix for each level.
//
// A vector is divided into cells, more finely at each level. In every node, one member holds that
// node's subtotal of a cell: the one that the cell's path leads to. On the way up, the holders of
// a cell in sibling nodes divide it among themselves and reduce their parts. On the way down they
// hand each other the finished parts.
//
// Take the tree ((0 1 2) (3 4)) of two hosts, and an all-reduce of the thirds a, b and c:
//
//   level 0, up     0 sums a, 1 b and 2 c for their host; 3 sums a and c, and 4 b, for theirs
//   level 1         0 and 3 swap and add their a, 1 and 4 their b, and 2 and 3 their c
//   level 0, down   each hands its thirds to the others on its host
//
// So each element crosses once in each direction. A level does not divide cells that are small, and
// then one member of each node does its work: here 0 and 3.

#include "tessera/collectives/messages/member_tree.h"
#include "tessera/collectives/messages/phase.h"

namespace tessera::detail {

/// These take contiguous tensors. Only the root of a reduce has a `result`.
Phases halving_all_reduce(const MemberTree& tree, int rank, const Tensor& input,
                          const Tensor& result, ReduceOp op);
Phases halving_reduce(const MemberTree& tree, int rank, int root, const Tensor& input,
                      const Tensor& result, ReduceOp op);
Phases halving_broadcast(const MemberTree& tree, int rank, int root, const Tensor& x);

/// These take a region for each member: the rank's terms for it, or the place of its data.
Phases halving_reduce_scatter(const MemberTree& tree, int rank, const std::vector<Region>& terms,
                              const Tensor& result, ReduceOp op);
Phases doubling_all_gather(const MemberTree& tree, int rank, const std::vector<Region>& places,
                           const Tensor& result);

}  // namespace tessera::detail
