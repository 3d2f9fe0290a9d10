#pragma once

// The index arithmetic of sliding windows.

#include <vector>

#include "tessera/dtensor/rule.h"

namespace tessera::detail {

/// The indices of a rank that has one run, or none.
inline Run only_run(const Runs& indices) { return indices.empty() ? Run() : *indices.begin(); }

/// All that the factor's `indices` reach, which may lie beyond the dim's ends.
Run reached(const Reach& reach, Run indices);

/// `count` consecutive places of a stretch, from `place` on, that show the dim's indices `index`,
/// `index + step`, and so on.
struct Segment {
  int64_t place;
  int64_t count;
  int64_t index;
  /// 1, -1 in a reflection, or 0 where an end is repeated.
  int64_t step;

  /// The indices that it shows.
  Run span() const;
  /// The part that shows some of `indices`; its count may be zero.
  Segment within(Run indices) const;
};

/// What `stretch` shows of the dim. Places that are padded with zeros are in no segment.
std::vector<Segment> segments_of(const Reach& reach, Run stretch);
/// The indices that those segments show.
Runs indices_in(const Reach& reach, Run stretch);

/// `layout` if no rank has several runs, and else chunks along the same mesh dims.
DimLayout in_single_runs(const DimLayout& layout, const Shape& mesh);

/// The layout of a factor of `extent` in which each index lies with the middle of its reach in
/// `dim`, and the reverse. Where that would unbalance the ranks by more than a window, they give
/// chunks, so that a chain of ops cannot make the cut drift.
///
/// With 0:5 | 5:9 of the dim, and windows of 3 at a stride of 2 and a padding of 1, the middles are
/// 0, 2, 4, 6 and 8. So the factor is cut as 0:3 | 3:5.
DimLayout factor_following(const Reach& reach, const DimLayout& dim, int64_t extent,
                           const Shape& mesh);
DimLayout dim_following(const Reach& reach, const DimLayout& factor, const Shape& mesh);

}  // namespace tessera::detail
