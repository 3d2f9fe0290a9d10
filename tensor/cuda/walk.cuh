#pragma once

#include "tessera/tensor/cuda/launch.cuh"
#include "tessera/tensor/detail/region.h"

namespace tessera::detail::cuda {

/// Numbers for a kernel. A few travel with its arguments, which must be `__grid_constant__`.
template <size_t kFew = 48>
class Table {
 public:
  /// `keep` holds a long table, and must live until the kernel is queued.
  Table(const std::vector<int64_t>& numbers, Tensor& keep) {
    if (numbers.size() <= std::size(few_)) {
      std::copy(numbers.begin(), numbers.end(), few_);
    } else {
      keep = Tensor::from(numbers).to(Device::cuda);
      many_ = on_gpu<int64_t>(keep);
    }
  }

  __device__ const int64_t* data() const { return many_ ? many_ : few_; }

 private:
  const int64_t* many_ = nullptr;
  int64_t few_[kFew] = {};
};

/// Of `count` pairs whose first numbers ascend, the last that starts at or below `value`, or else
/// the first.
__device__ inline const int64_t* pair_at_or_below(const int64_t* pairs, int64_t count,
                                                  int64_t value) {
  while (count > 1) {
    const int64_t half = count / 2;
    if (pairs[2 * half] <= value) pairs += 2 * half;
    count -= half;
  }
  return pairs;
}

/// Adds a product of index sets to a table, so that `offset_of` finds its elements. `levels` are
/// outermost first, and none is empty. The table gets their number, and then for each, innermost
/// first: size, stride, number of runs, and each run's first position and first index.
inline void encode_walk(std::span<const Region::Level> levels, std::vector<int64_t>& table) {
  table.push_back(std::ssize(levels));
  for (size_t left = levels.size(); left > 0; --left) {
    const Region::Level& level = levels[left - 1];
    table.insert(table.end(), {level.indices.size(), level.stride, level.indices.run_count()});
    int64_t position = 0;
    for (const Run run : level.indices) {
      table.insert(table.end(), {position, run.begin});
      position += run.size();
    }
  }
}

/// Of the element with that row-major number.
__device__ inline int64_t offset_of(const int64_t* walk, int64_t number) {
  const int64_t* level = walk + 1;
  int64_t offset = 0;
  for (int64_t left = walk[0]; left > 0; --left) {
    const int64_t size = level[0];
    const int64_t runs = level[2];
    const int64_t above = left == 1 ? 0 : number / size;
    const int64_t position = number - above * size;
    const int64_t* run = pair_at_or_below(level + 3, runs, position);
    offset += (run[1] + position - run[0]) * level[1];
    number = above;
    level += 3 + 2 * runs;
  }
  return offset;
}

}  // namespace tessera::detail::cuda
