#include "tessera/tensor/cuda/gpu.h"

#include "tessera/base/detail/format.h"
#include "tessera/base/rank_context.h"
#include "tessera/tensor/cuda/blas.h"
#include "tessera/tensor/cuda/choice.h"
#include "tessera/tensor/detail/kernels.h"

namespace tessera::detail::cuda {
namespace {

/// A host that is further ahead than this with its uploads waits, since pinned memory is scarce.
constexpr int64_t kMostUploadingBytes = int64_t{256} << 20;

std::shared_ptr<Gpu>& rank_gpu() { return RankContext::current().state<std::shared_ptr<Gpu>>(); }

}  // namespace

Gpu& Gpu::current() {
  if (started() == nullptr) start_on(choose_gpu());
  Gpu& gpu = *started();
  // The thread may be a helper of the rank, or the program may have used another GPU meanwhile.
  // A new thread is told GPU 0, but has no context until it selects one, and cuBLAS needs that.
  thread_local bool has_selected = false;
  int index = -1;
  if (has_selected) check(cudaGetDevice(&index), "asking for the current GPU");
  if (index != gpu.index_) check(cudaSetDevice(gpu.index_), "selecting the GPU");
  has_selected = true;
  return gpu;
}

Gpu* Gpu::started() { return rank_gpu().get(); }

void Gpu::start_on(int index) {
  if (const Gpu* gpu = started()) {
    if (gpu->index_ == index) return;
    fail(
        "set_device: this rank already uses GPU {} and cannot change to {}; choose before the "
        "first tensor on cuda",
        gpu->index_, index);
  }
  const int count = count_gpus();
  if (index < 0 || index >= count) {
    fail("set_device: there is no GPU {}; this process sees {}, numbered from 0", index, count);
  }
  check(cudaSetDevice(index), "selecting the GPU");
  const auto gpu = std::make_shared<Gpu>(index);
  rank_gpu() = gpu;
}

Gpu::Gpu(int index)
    : index_(index),
      memory_(new CachingAllocator(index, Device::cuda)),
      pinned_(new CachingAllocator(index, Device::cpu)) {}

Gpu::~Gpu() {
  const DeviceScope scope(index_);
  cudaStreamSynchronize(stream());
  blas_.reset();
  fft_plans_.reset();
}

Blas& Gpu::blas() {
  if (!blas_) blas_ = std::make_unique<Blas>(*this);
  return *blas_;
}

std::byte* Gpu::address_of(const Tensor& x) const {
  if (!x.defined()) return nullptr;
  if (x.device() != Device::cuda) {
    fail("cuda: an operand of shape {} is on {}; move it with to(Device::cuda)", x.shape(),
         x.device());
  }
  if (x.storage().block()->foreign) return output_bytes(x);
  auto* block = static_cast<CachingAllocator::Block*>(x.storage().block());
  if (block->allocator != memory_.get()) {
    const int home = static_cast<CachingAllocator*>(block->allocator)->gpu();
    if (home != index_) {
      fail(
          "cuda: a tensor of shape {} lies on GPU {}, but this rank uses GPU {}; pass it through "
          "the cpu",
          x.shape(), home, index_);
    }
    block->is_shared = true;
  }
  if (block->is_shared) check(cudaDeviceSynchronize(), "queued work");
  return output_bytes(x);
}

Tensor Gpu::pinned(const Shape& shape, DType dtype) const {
  return {Storage(pinned_->allocate(numel(shape) * item_size(dtype))), shape, dtype};
}

void Gpu::queue_upload(const Tensor& pinned, std::byte* to) {
  if (pinned.numel() == 0) return;
  while (!uploads_.empty() &&
         (uploading_bytes_ > kMostUploadingBytes || uploads_.front().done.has_passed())) {
    retire_oldest_upload();
  }
  check(cudaMemcpyAsync(to, pinned.bytes(), pinned.nbytes(), cudaMemcpyHostToDevice, stream()),
        "a copy to the GPU");
  uploads_.push_back({pinned, Event(stream())});
  uploading_bytes_ += pinned.nbytes();
}

void Gpu::retire_oldest_upload() {
  uploads_.front().done.wait();
  uploading_bytes_ -= uploads_.front().source.nbytes();
  uploads_.pop_front();
}

void Gpu::queue_download(const std::byte* from, const Tensor& on_host) const {
  if (on_host.numel() == 0) return;
  check(cudaMemcpyAsync(output_bytes(on_host), from, on_host.nbytes(), cudaMemcpyDeviceToHost,
                        stream()),
        "a copy from the GPU");
}

void Gpu::synchronize() {
  check(cudaStreamSynchronize(stream()), "queued work");
  uploads_.clear();
  uploading_bytes_ = 0;
  {
    const std::lock_guard lock(mutex_);
    if (!condemned_.empty()) throw Error(condemned_);
  }
  checks_.resolve(stream());
}

void Gpu::condemn(const std::string& why) {
  const std::lock_guard lock(mutex_);
  if (condemned_.empty()) condemned_ = why;
}

void Gpu::release_cached_memory() {
  while (!uploads_.empty()) retire_oldest_upload();
  memory_->release_cached();
  pinned_->release_cached();
}

}  // namespace tessera::detail::cuda
