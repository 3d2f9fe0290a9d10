#include "tessera/base/detail/format.h"
#include "tessera/tensor/cuda.h"
#include "tessera/tensor/cuda/attention.h"
#include "tessera/tensor/cuda/device.h"
#include "tessera/tensor/detail/kernels.h"

namespace tessera {
namespace {

[[noreturn]] void refuse() {
  detail::fail(
      "cuda: this build of Tessera has no CUDA; use the device cpu, or build it where CMake finds "
      "the CUDA Toolkit");
}

}  // namespace

namespace cuda {

int device_count() { return 0; }
void set_device(int /*index*/) { refuse(); }
int current_device() { refuse(); }
void synchronize() { refuse(); }
bool allow_tf32() { return false; }
void set_allow_tf32(bool /*allow*/) {}
void* current_stream() { refuse(); }

}  // namespace cuda

const detail::Kernels& detail::cuda_kernels() { refuse(); }

namespace detail::cuda {

Storage::Block* allocate(int64_t /*bytes*/) { refuse(); }
MemoryStats memory_stats() { return {}; }
void reset_peak_memory() {}
void release_cached_memory() {}
Tensor upload(const Tensor& /*on_host*/) { refuse(); }
Tensor download(const Tensor& /*on_device*/) { refuse(); }
void await_other_ranks(const Tensor& /*x*/) { refuse(); }
void refuse_if(const Tensor& /*fault*/, std::string_view /*message*/) { refuse(); }
AttentionCalls& attention_calls() { refuse(); }
void concatenate(std::span<const Tensor> /*tensors*/, const Tensor& /*out*/) { refuse(); }
void scale_all(std::span<const Tensor> /*tensors*/, const Tensor& /*factor*/) { refuse(); }
Tensor total_magnitude(std::span<const Tensor> /*tensors*/, bool /*largest*/) { refuse(); }
std::function<void()> after_queued_work(const std::function<void()>& /*release*/) { refuse(); }

}  // namespace detail::cuda
}  // namespace tessera
