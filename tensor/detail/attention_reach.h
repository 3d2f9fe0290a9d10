#pragma once

// Which local keys the local queries of a problem can see, so that kernels skip the rest.

#include <algorithm>
#include <limits>

#include "tessera/tensor/detail/fused_kernels.h"

namespace tessera::detail {

/// Cuts the queries into tiles of at most `most`. One ends early where the positions jump by more
/// than `jump`, as in a zigzag, since its rows before that would compute scores that only those
/// after it see.
inline std::vector<Run> query_tiles(std::span<const int64_t> positions, int64_t most,
                                    int64_t jump) {
  std::vector<Run> tiles;
  for (int64_t i = 0; i < std::ssize(positions); ++i) {
    const bool jumps =
        i > 0 && positions[i] - positions[i - 1] > jump && tiles.back().size() >= most / 8;
    if (i == 0 || jumps || tiles.back().size() == most) tiles.push_back({i, i});
    ++tiles.back().end;
  }
  return tiles;
}

/// For one batch row.
class RowReach {
 public:
  RowReach(const AttentionProblem& problem, int64_t batch)
      : problem_(problem), keys_(problem.key_positions) {
    const AttentionMask& mask = problem.mask;
    if (!mask.documents.empty()) documents_ = mask.documents.data() + batch * mask.keys;
    if (!mask.visible.empty()) visible_ = mask.visible.data() + batch * mask.keys;
  }

  /// The keys outside which a query sees none. Both ends ascend with the query.
  Run reach(int64_t query) const {
    const Run global = problem_.mask.reach(problem_.query_positions[query]);
    return {local_key(global.begin), local_key(global.end)};
  }

  /// `keys` without those at its ends that none of `queries` sees by documents or padding.
  Run trim(Run queries, Run keys) const {
    if (!documents_ && !visible_) return keys;
    int64_t lowest = std::numeric_limits<int64_t>::max();
    int64_t highest = 0;
    for (int64_t query = queries.begin; documents_ && query < queries.end; ++query) {
      lowest = std::min(lowest, document_of(query));
      highest = std::max(highest, document_of(query));
    }
    const auto unseen = [&](int64_t key) {
      const int64_t at = keys_[key];
      return (visible_ && visible_[at] == 0) ||
             (documents_ && (documents_[at] < lowest || documents_[at] > highest));
    };
    while (keys.size() > 0 && unseen(keys.begin)) ++keys.begin;
    while (keys.size() > 0 && unseen(keys.end - 1)) --keys.end;
    return keys;
  }

 protected:
  int64_t local_key(int64_t position) const {
    return std::lower_bound(keys_.begin(), keys_.end(), position) - keys_.begin();
  }
  int64_t document_of(int64_t query) const { return documents_[problem_.query_positions[query]]; }

  const AttentionProblem& problem_;
  std::span<const int64_t> keys_;
  const int64_t* documents_ = nullptr;
  const uint8_t* visible_ = nullptr;
};

}  // namespace tessera::detail
