#include "tessera/pipeline/detail/balance.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "tessera/base/detail/format.h"
#include "tessera/pipeline/schedule.h"

namespace tessera::detail {
namespace {

/// The least limit under which filling one stage after another needs no more than `stages`.
int64_t least_limit(const std::vector<int64_t>& costs, int stages) {
  int64_t low = std::ranges::max(costs);
  int64_t high = std::reduce(costs.begin(), costs.end());
  while (low < high) {
    const int64_t limit = std::midpoint(low, high);
    int needed = 1;
    int64_t filled = 0;
    for (const int64_t cost : costs) {
      needed += filled + cost > limit ? 1 : 0;
      filled = filled + cost > limit ? cost : filled + cost;
    }
    needed <= stages ? high = limit : low = limit + 1;
  }
  return low;
}

}  // namespace

std::vector<int> balanced_counts(const std::vector<double>& costs, int stages) {
  if (stages < 1 || stages > nn::kMaxPipelineForwards) {
    fail("balance_stages: {} stages; give from 1 to {}", stages, nn::kMaxPipelineForwards);
  }
  const auto parts = static_cast<int>(costs.size());
  std::vector<int> counts(stages);
  if (parts <= stages) {
    std::fill(counts.end() - parts, counts.end(), 1);
    return counts;
  }
  // In whole numbers, equal blocks tie exactly, whatever the rounding of their sums.
  const double unit = std::max(std::reduce(costs.begin(), costs.end()), 1e-300) / 1e8;
  std::vector<int64_t> whole(parts);
  std::ranges::transform(costs, whole.begin(),
                         [&](double cost) { return 1 + std::llround(cost / unit); });
  const int64_t limit = least_limit(whole, stages);

  // For the first `end` parts in the stages so far: the least sum of the stages' squared costs,
  // and how many parts the last of those stages then has.
  std::vector<int64_t> least(parts + 1, INT64_MAX);
  least[0] = 0;
  std::vector<std::vector<int>> taken(stages, std::vector<int>(parts + 1));
  for (int stage = 0; stage < stages; ++stage) {
    for (int end = parts; end > 0; --end) {
      int64_t cost = 0;
      for (int first = end - 1; first >= 0 && (cost += whole[first]) <= limit; --first) {
        if (least[first] == INT64_MAX || least[first] + cost * cost > least[end]) continue;
        least[end] = least[first] + cost * cost;
        taken[stage][end] = end - first;
      }
    }
  }
  for (int stage = stages - 1, end = parts; stage >= 0; end -= counts[stage--]) {
    counts[stage] = taken[stage][end];
  }
  return counts;
}

}  // namespace tessera::detail
