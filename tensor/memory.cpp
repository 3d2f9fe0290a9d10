#include "tessera/tensor/memory.h"

#include <array>
#include <bit>
#include <cstdlib>
#include <mutex>
#include <new>
#include <thread>

#include <sys/mman.h>

#include "tessera/base/detail/events.h"
#include "tessera/base/detail/format.h"
#include "tessera/base/rank_context.h"
#include "tessera/tensor/cuda/device.h"

namespace tessera {
namespace detail {
namespace {

using Block = Storage::Block;

/// A block's bookkeeping stands in its first cache line.
constexpr int64_t kHeader = 64;
constexpr int64_t kHugePage = int64_t{2} << 20;
constexpr int64_t kCacheSlack = int64_t{16} << 20;
static_assert(sizeof(Block) <= kHeader);

// Reuse would hide a use after free from the address sanitizer.
#ifdef __SANITIZE_ADDRESS__
constexpr bool kReuse = false;
#else
constexpr bool kReuse = true;
#endif

/// The data of a large block starts further in, so that no row of 256 bytes straddles more of the
/// pairs of cache lines that processors fetch than it must.
constexpr int64_t data_offset(int64_t bytes) { return bytes >= kHugePage ? 256 : kHeader; }

/// Four sizes to each doubling, so that a block is at most a quarter larger than asked for.
struct SizeClass {
  explicit SizeClass(int64_t bytes) {
    const auto last = static_cast<uint64_t>(std::max<int64_t>(bytes + data_offset(bytes), 257) - 1);
    const int shift = static_cast<int>(std::bit_width(last)) - 3;
    index = 4 * static_cast<size_t>(shift) + (last >> shift) - 4;
    capacity = static_cast<int64_t>((last >> shift) + 1) << shift;
  }

  size_t index;
  int64_t capacity;
};

void* allocate_pages(int64_t capacity) {
  void* memory = nullptr;
  const bool huge = capacity >= kHugePage;
  if (posix_memalign(&memory, huge ? kHugePage : kHeader, capacity) != 0) return nullptr;
  if (huge) madvise(memory, capacity, MADV_HUGEPAGE);
  return memory;
}

/// Other threads come to a rank's pool only to free a tensor, so it is hardly ever contended. A
/// std::mutex unlocks with a second atomic exchange, which would cost a small op a tenth of its
/// time.
class SpinLock {
 public:
  void lock() {
    while (is_held_.test_and_set(std::memory_order_acquire)) std::this_thread::yield();
  }
  void unlock() { is_held_.clear(std::memory_order_release); }

 private:
  std::atomic_flag is_held_;
};

}  // namespace

/// A rank's caching allocator: fresh pages cost more than most ops on them. In use and cached
/// together stay within about twice the peak. Tensors may outlive their rank, so the pool lives
/// until the rank and the last block are gone.
class MemoryPool final : public Allocator {
 public:
  Block* allocate(int64_t bytes, Device device) {
    const bool real = device != Device::meta;
    const SizeClass size(real ? bytes : 0);
    const std::lock_guard lock(mutex_);
    void* memory = reuse(size.index);
    if (memory == nullptr) memory = fresh(size, bytes);
    MemoryStats& stats = stats_of(device);
    stats.bytes_in_use += bytes;
    stats.peak_bytes = std::max(stats.peak_bytes, stats.bytes_in_use);
    ++stats.allocations;
    ++users_;
    std::byte* data = real ? static_cast<std::byte*>(memory) + data_offset(bytes) : nullptr;
    return new (memory) Block{1, data, bytes, this, device};
  }

  void free(Block* block) override {
    std::unique_lock lock(mutex_);
    // Once its rank is gone, the thread's context may be too.
    if (block->device == Device::meta && has_rank_) emit(&EventSink::on_release, block);
    stats_of(block->device).bytes_in_use -= block->bytes;
    if (caching_) {
      const SizeClass size = class_of(*block);
      cached_[size.index] = new (block) CachedBlock{cached_[size.index], size};
      stats_of(Device::cpu).cached_bytes += size.capacity;
    } else {
      std::free(block);
    }
    leave(lock);
  }

  void abandon() {
    std::unique_lock lock(mutex_);
    caching_ = false;
    has_rank_ = false;
    trim(0);
    leave(lock);
  }

  MemoryStats stats(Device device) {
    const std::lock_guard lock(mutex_);
    return stats_of(device);
  }

  void reset_peaks() {
    const std::lock_guard lock(mutex_);
    for (MemoryStats& stats : stats_) stats.peak_bytes = stats.bytes_in_use;
  }

  void release_cached() {
    const std::lock_guard lock(mutex_);
    trim(0);
  }

 private:
  /// Takes the place of a free block's bookkeeping, so that the lists need no memory of their own.
  struct CachedBlock {
    CachedBlock* next;
    SizeClass size;
  };
  static_assert(sizeof(CachedBlock) <= kHeader);

  static SizeClass class_of(const Block& block) { return SizeClass(block.data ? block.bytes : 0); }

  MemoryStats& stats_of(Device device) { return stats_[static_cast<size_t>(device)]; }

  void* reuse(size_t index) {
    CachedBlock* block = cached_[index];
    if (block == nullptr) return nullptr;
    cached_[index] = block->next;
    stats_of(Device::cpu).cached_bytes -= block->size.capacity;
    return block;
  }

  void* fresh(const SizeClass& size, int64_t bytes) {
    const MemoryStats& stats = stats_of(Device::cpu);
    trim(2 * stats.peak_bytes - stats.bytes_in_use + kCacheSlack);
    if (void* memory = allocate_pages(size.capacity)) return memory;
    trim(0);
    if (void* memory = allocate_pages(size.capacity)) return memory;
    fail(
        "out of memory: {} bytes were asked for on cpu, and this rank has {} in use; cut the "
        "tensors over more ranks or make them smaller",
        bytes, stats.bytes_in_use);
  }

  /// Frees cached blocks, the largest first, until at most `limit` bytes are left.
  void trim(int64_t limit) {
    const int64_t& cached = stats_of(Device::cpu).cached_bytes;
    for (size_t index = cached_.size(); cached > limit && index-- > 0;) {
      while (cached > limit && cached_[index] != nullptr) std::free(reuse(index));
    }
  }

  void leave(std::unique_lock<SpinLock>& lock) {
    const bool last = --users_ == 0;
    lock.unlock();
    if (last) delete this;
  }

  SpinLock mutex_;
  bool caching_ = kReuse;
  bool has_rank_ = true;
  int64_t users_ = 1;
  std::array<MemoryStats, 2> stats_;
  /// By size class, the block that was freed last.
  std::array<CachedBlock*, 256> cached_ = {};
};

namespace {

MemoryPool& rank_pool() {
  struct Abandon {
    void operator()(MemoryPool* pool) const { pool->abandon(); }
  };
  struct Owner {
    std::unique_ptr<MemoryPool, Abandon> pool{new MemoryPool};
  };
  return *RankContext::current().state<Owner>().pool;
}

}  // namespace

Storage::Storage(int64_t bytes, Device device)
    : block_(device == Device::cuda ? cuda::allocate(bytes) : rank_pool().allocate(bytes, device)) {
  if (device == Device::meta) emit(&EventSink::on_allocation, block_, bytes);
}

void Storage::release(Block* block) {
  // Only an owner can add another, so the last one need not decrement the count atomically.
  if (block->owners.load(std::memory_order_acquire) == 1 ||
      block->owners.fetch_sub(1, std::memory_order_acq_rel) == 1) {
    block->allocator->free(block);
  }
}

}  // namespace detail

MemoryStats memory_stats(Device device) {
  return device == Device::cuda ? detail::cuda::memory_stats() : detail::rank_pool().stats(device);
}

void reset_peak_memory() {
  detail::rank_pool().reset_peaks();
  detail::cuda::reset_peak_memory();
}

void release_cached_memory() {
  detail::rank_pool().release_cached();
  detail::cuda::release_cached_memory();
}

}  // namespace tessera
