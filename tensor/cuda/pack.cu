// Moves regions to or from dense memory in one launch, however many there are and however many runs
// they have.

#include "tessera/tensor/cuda/walk.cuh"

namespace tessera::detail::cuda {
namespace {

/// The elements [first, first + count) of a region, and their place in the dense memory.
struct Stretch {
  const Region* region;
  int64_t first;
  int64_t count;
  int64_t place;
};

template <size_t kFew>
struct PackArguments {
  /// In units. For each stretch a pair: how many come before it, and where its entry is. An entry
  /// has the region's offset from `scattered`, the stretch's `first` and `place`, and the walk.
  Table<kFew> table;
  int64_t stretches;
  std::byte* scattered;
  std::byte* dense;
  int64_t count;
  int unit;
  bool packing;
};

template <class Unit>
__device__ void move_unit(std::byte* to, const std::byte* from) {
  *reinterpret_cast<Unit*>(to) = *reinterpret_cast<const Unit*>(from);
}

template <size_t kFew>
__global__ void pack_kernel(const __grid_constant__ PackArguments<kFew> a) {
  for_each_item(a.count, [&](int64_t item) {
    const int64_t* stretch = pair_at_or_below(a.table.data(), a.stretches, item);
    const int64_t* entry = a.table.data() + stretch[1];
    const int64_t i = item - stretch[0];
    std::byte* scattered = a.scattered + (entry[0] + offset_of(entry + 3, entry[1] + i)) * a.unit;
    std::byte* dense = a.dense + (entry[2] + i) * a.unit;
    std::byte* to = a.packing ? dense : scattered;
    const std::byte* from = a.packing ? scattered : dense;
    if (a.unit == 16) return move_unit<uint4>(to, from);
    if (a.unit == 8) return move_unit<uint64_t>(to, from);
    if (a.unit == 4) return move_unit<uint32_t>(to, from);
    a.unit == 2 ? move_unit<uint16_t>(to, from) : move_unit<uint8_t>(to, from);
  });
}

std::vector<Region::Level> levels_of(const Region& region) {
  if (region.is_dense()) return {{Runs::range(0, region.numel()), 1}};
  return region.levels();
}

/// How many neighbours can move as one unit of up to 16 bytes.
int64_t widest_unit(std::span<const Stretch> stretches, const std::byte* dense, int64_t item) {
  const auto misalignment = [item](const std::byte* address) {
    return static_cast<int64_t>(reinterpret_cast<uintptr_t>(address) % 16) / item;
  };
  // The bits of all counts of elements that must be whole units.
  int64_t lengths = 16 / item | misalignment(dense);
  for (const Stretch& stretch : stretches) {
    const std::vector<Region::Level> levels = levels_of(*stretch.region);
    if (levels.back().stride != 1) return 1;
    lengths |= stretch.first | stretch.count | stretch.place | misalignment(stretch.region->base());
    for (const Run run : levels.back().indices) lengths |= run.begin | run.end;
    for (size_t i = 0; i + 1 < levels.size(); ++i) lengths |= levels[i].stride;
  }
  return lengths & -lengths;
}

/// The stretches are of one storage, and none is empty.
void move_stretches(std::span<const Stretch> stretches, std::byte* dense, bool packing) {
  const Region& leader = *stretches[0].region;
  const Gpu& gpu = Gpu::current();
  gpu.address_of(leader.tensor());
  const int64_t item = item_size(leader.tensor().dtype());
  if (stretches.size() == 1 && leader.is_dense()) {
    std::byte* own = leader.base() + stretches[0].first * item;
    dense += stretches[0].place * item;
    return check(cudaMemcpyAsync(packing ? dense : own, packing ? own : dense,
                                 stretches[0].count * item, cudaMemcpyDeviceToDevice, gpu.stream()),
                 "a copy on the GPU");
  }
  const int64_t wide = widest_unit(stretches, dense, item);
  std::vector<int64_t> numbers(2 * stretches.size());
  int64_t units = 0;
  for (size_t s = 0; s < stretches.size(); ++s) {
    const Stretch& stretch = stretches[s];
    numbers[2 * s] = std::exchange(units, units + stretch.count / wide);
    numbers[2 * s + 1] = std::ssize(numbers);
    numbers.insert(numbers.end(), {(stretch.region->base() - leader.base()) / (wide * item),
                                   stretch.first / wide, stretch.place / wide});
    std::vector<Region::Level> levels = levels_of(*stretch.region);
    Runs inner;
    for (const Run run : levels.back().indices) inner.append({run.begin / wide, run.end / wide});
    levels.back().indices = inner;
    for (size_t i = 0; i + 1 < levels.size(); ++i) levels[i].stride /= wide;
    encode_walk(levels, numbers);
  }
  const auto run = [&]<size_t kFew> {
    Tensor keep;
    launch(pack_kernel<kFew>, thread_each(units),
           {Table<kFew>(numbers, keep), std::ssize(stretches), leader.base(), dense, units,
            static_cast<int>(wide * item), packing});
  };
  // Long arguments slow a launch down, but less than an upload would.
  numbers.size() <= 48 ? run.template operator()<48>() : run.template operator()<496>();
}

}  // namespace

void move_regions(std::span<const PackedRegion> regions, std::byte* dense, bool packing) {
  std::map<const Storage::Block*, std::vector<Stretch>> by_storage;
  for (const auto& [region, first] : regions) {
    if (region.numel() > 0)
      by_storage[region.tensor().storage().block()].push_back({&region, 0, region.numel(), first});
  }
  for (const auto& [storage, stretches] : by_storage) move_stretches(stretches, dense, packing);
}

void CudaKernels::pack(const Region& from, int64_t first, int64_t count, std::byte* out) const {
  if (count > 0) move_stretches({{{&from, first, count, 0}}}, out, true);
}

void CudaKernels::unpack(const std::byte* from, const Region& out, int64_t first,
                         int64_t count) const {
  if (count > 0) move_stretches({{{&out, first, count, 0}}}, const_cast<std::byte*>(from), false);
}

}  // namespace tessera::detail::cuda
