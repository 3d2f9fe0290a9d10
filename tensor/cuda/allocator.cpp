#include "tessera/tensor/cuda/allocator.h"

#include <algorithm>

#include "tessera/base/detail/format.h"
#include "tessera/base/detail/settings.h"
#include "tessera/base/shape.h"
#include "tessera/tensor/cuda/runtime.h"

namespace tessera::detail::cuda {
namespace {

/// What cudaMalloc aligns to, and what cuBLAS wants for its fastest kernels.
constexpr int64_t kAlignment = 256;
constexpr int64_t kLarge = int64_t{1} << 20;
constexpr int64_t kPage = int64_t{2} << 20;

/// Segments grow with what the rank holds, so that hundreds of simulated ranks fit on one GPU.
int64_t segment_size(int64_t capacity, bool large, int64_t reserved) {
  if (!large) return std::max(capacity, std::clamp(reserved, kPage / 64, kPage));
  return round_up(std::max(capacity, std::min(reserved, 16 * kPage)), kPage);
}

/// Merges `block->next` into `block`.
void absorb_next(CachingAllocator::Block* block) {
  const CachingAllocator::Block* gone = block->next;
  block->capacity += gone->capacity;
  block->next = gone->next;
  if (block->next) block->next->previous = block;
  delete gone;
}

}  // namespace

CachingAllocator::CachingAllocator(int gpu, Device device)
    : gpu_(gpu), device_(device), caching_(switch_setting("TESSERA_CUDA_CACHE").value_or(true)) {}

Storage::Block* CachingAllocator::allocate(int64_t bytes) {
  // Without the cache, sizes are exact, so that a sanitizer sees an access just past the end.
  const int64_t capacity = round_up(std::max<int64_t>(bytes, 1), caching_ ? kAlignment : 1);
  const bool large = capacity >= kLarge;
  const std::lock_guard lock(mutex_);
  Block* block = best_fit(capacity, large);
  if (block == nullptr) block = new_segment(capacity, large);
  if (block == nullptr) refuse(bytes);
  split(block, capacity);
  block->owners = 1;
  block->bytes = bytes;
  block->allocator = this;
  block->device = device_;
  stats_.bytes_in_use += bytes;
  stats_.peak_bytes = std::max(stats_.peak_bytes, stats_.bytes_in_use);
  ++stats_.allocations;
  ++users_;
  return block;
}

void CachingAllocator::free(Storage::Block* freed) {
  auto* block = static_cast<Block*>(freed);
  if (block->is_shared.exchange(false)) {
    const DeviceScope scope(gpu_);
    cudaDeviceSynchronize();
  }
  std::unique_lock lock(mutex_);
  stats_.bytes_in_use -= block->bytes;
  if (block->next && block->next->is_free) {
    unlist(block->next);
    absorb_next(block);
  }
  if (block->previous && block->previous->is_free) {
    block = block->previous;
    unlist(block);
    absorb_next(block);
  }
  list(block);
  if (!caching_) release_free_segments();
  leave(lock);
}

void CachingAllocator::Abandon::operator()(CachingAllocator* allocator) const {
  std::unique_lock lock(allocator->mutex_);
  allocator->caching_ = false;
  allocator->release_free_segments();
  allocator->leave(lock);
}

MemoryStats CachingAllocator::stats() {
  const std::lock_guard lock(mutex_);
  return stats_;
}

void CachingAllocator::reset_peak() {
  const std::lock_guard lock(mutex_);
  stats_.peak_bytes = stats_.bytes_in_use;
}

void CachingAllocator::release_cached() {
  const std::lock_guard lock(mutex_);
  release_free_segments();
}

CachingAllocator::Block* CachingAllocator::best_fit(int64_t capacity, bool large) {
  const auto found = free_[large].lower_bound({capacity, nullptr});
  if (found == free_[large].end()) return nullptr;
  Block* block = found->second;
  unlist(block);
  return block;
}

CachingAllocator::Block* CachingAllocator::new_segment(int64_t capacity, bool large) {
  int64_t size = caching_ ? segment_size(capacity, large, reserved_[large]) : capacity;
  std::byte* data = reserve(size);
  if (data == nullptr) {
    release_free_segments();
    size = capacity;
    data = reserve(size);
  }
  if (data == nullptr) return nullptr;
  reserved_[large] += size;
  auto* block = new Block();
  block->data = data;
  block->capacity = size;
  block->is_large = large;
  return block;
}

std::byte* CachingAllocator::reserve(int64_t bytes) const {
  void* data = nullptr;
  const cudaError_t status = device_ == Device::cuda
                                 ? cudaMalloc(&data, bytes)
                                 : cudaHostAlloc(&data, bytes, cudaHostAllocDefault);
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    return nullptr;
  }
  check(status, "allocating memory");
  return static_cast<std::byte*>(data);
}

void CachingAllocator::refuse(int64_t bytes) const {
  if (device_ != Device::cuda) {
    fail(
        "out of memory: {} bytes of pinned host memory were asked for, and this rank has {} in "
        "use; send smaller tensors",
        bytes, stats_.bytes_in_use);
  }
  size_t available = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&available, &total), "asking for the free memory");
  fail(
      "out of memory: {} bytes were asked for on cuda, and this rank has {} in use and {} cached "
      "between them; GPU {} has {} free of {}; cut the tensors over more ranks or make them "
      "smaller",
      bytes, stats_.bytes_in_use, stats_.cached_bytes, gpu_, available, total);
}

void CachingAllocator::split(Block* block, int64_t capacity) {
  const int64_t left = block->capacity - capacity;
  if (left < (block->is_large ? kLarge : kAlignment)) return;
  auto* rest = new Block();
  rest->data = block->data + capacity;
  rest->capacity = left;
  rest->is_large = block->is_large;
  rest->previous = block;
  rest->next = block->next;
  if (rest->next) rest->next->previous = rest;
  block->next = rest;
  block->capacity = capacity;
  list(rest);
}

void CachingAllocator::list(Block* block) {
  block->is_free = true;
  free_[block->is_large].emplace(std::pair(block->capacity, block->data), block);
  stats_.cached_bytes += block->capacity;
}

void CachingAllocator::unlist(Block* block) {
  block->is_free = false;
  free_[block->is_large].erase({block->capacity, block->data});
  stats_.cached_bytes -= block->capacity;
}

// Errors are passed over: this runs in destructors, perhaps after the runtime has shut down.
void CachingAllocator::release_free_segments() {
  std::vector<Block*> whole;
  for (const FreeBlocks& blocks : free_) {
    for (const auto& [key, block] : blocks) {
      if (!block->previous && !block->next) whole.push_back(block);
    }
  }
  if (whole.empty()) return;
  const DeviceScope scope(gpu_);
  // cudaFree may wait for queued kernels, but does not promise to.
  if (device_ == Device::cuda) cudaDeviceSynchronize();
  for (Block* block : whole) {
    unlist(block);
    reserved_[block->is_large] -= block->capacity;
    device_ == Device::cuda ? cudaFree(block->data) : cudaFreeHost(block->data);
    delete block;
  }
}

void CachingAllocator::leave(std::unique_lock<std::mutex>& lock) {
  const bool last = --users_ == 0;
  lock.unlock();
  if (last) delete this;
}

}  // namespace tessera::detail::cuda
