#pragma once

#include <deque>
#include <mutex>

#include "tessera/tensor/cuda/allocator.h"
#include "tessera/tensor/cuda/deferred_checks.h"

namespace tessera::detail::cuda {

class Blas;
class FftPlans;

/// A rank's hold on its GPU: one stream for all ops, and what is ordered by that stream.
class Gpu : public std::enable_shared_from_this<Gpu> {
 public:
  /// The calling rank's, started on first use. It becomes the thread's current GPU.
  static Gpu& current();
  /// Null if the rank has not used one.
  static Gpu* started();
  /// Starts the rank on the GPU `index`, unless it is there already.
  static void start_on(int index);

  explicit Gpu(int index);
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  ~Gpu();

  int index() const { return index_; }
  cudaStream_t stream() const { return stream_.get(); }
  CachingAllocator& memory() const { return *memory_; }
  DeferredChecks& checks() { return checks_; }
  Blas& blas();
  /// Null until the first transform.
  std::shared_ptr<FftPlans>& fft_plans() { return fft_plans_; }

  /// Where work on the rank's stream finds the tensor; null for an undefined one. It refuses a
  /// tensor on another device, and waits for one that has passed between ranks of this process.
  std::byte* address_of(const Tensor& x) const;

  /// A cpu tensor that the GPU can copy from and to while the host goes on.
  Tensor pinned(const Shape& shape, DType dtype) const;
  /// Queues a copy of the contiguous `pinned` tensor, which nobody may write to afterwards.
  void queue_upload(const Tensor& pinned, std::byte* to);
  /// Queues a copy, which is there after `synchronize`.
  void queue_download(const std::byte* from, const Tensor& on_host) const;

  /// Waits for the stream, and throws if what it computed cannot be trusted.
  void synchronize();
  /// Makes every wait throw `why` from now on. Any thread may call it.
  void condemn(const std::string& why);
  void release_cached_memory();

 private:
  struct Upload {
    Tensor source;
    Event done;
  };

  void retire_oldest_upload();

  int index_;
  Stream stream_;
  CachingAllocator::Owner memory_;
  CachingAllocator::Owner pinned_;
  DeferredChecks checks_;
  std::unique_ptr<Blas> blas_;
  std::shared_ptr<FftPlans> fft_plans_;
  std::deque<Upload> uploads_;
  int64_t uploading_bytes_ = 0;
  std::mutex mutex_;
  std::string condemned_;
};

/// `Gpu::address_of` for the calling rank.
template <class T = std::byte>
T* on_gpu(const Tensor& x) {
  return reinterpret_cast<T*>(Gpu::current().address_of(x));
}

}  // namespace tessera::detail::cuda
