#pragma once

// What the rest of the library asks of the GPU. It names nothing of CUDA, so that a build without
// the toolkit can answer it too.

#include <functional>
#include <span>
#include <string_view>

#include "tessera/tensor/tensor.h"

namespace tessera::detail::cuda {

Storage::Block* allocate(int64_t bytes);
/// These three start no GPU that the rank has not used.
MemoryStats memory_stats();
void reset_peak_memory();
void release_cached_memory();

/// Contiguous copies. Only `download` waits for the device.
Tensor upload(const Tensor& on_host);
Tensor download(const Tensor& on_device);

/// Before a write in place: waits for what other ranks of this process have queued on `x`.
void await_other_ranks(const Tensor& x);

/// Makes the rank's next wait throw `message` if the single bool `fault` is true.
void refuse_if(const Tensor& fault, std::string_view message);

// These three take contiguous floating tensors, dozens in a launch.

/// Converts their elements into `out`, one tensor after another.
void concatenate(std::span<const Tensor> tensors, const Tensor& out);
/// In place, by a single float64. Nobody else may see them.
void scale_all(std::span<const Tensor> tensors, const Tensor& factor);
/// The `largest` magnitude or else the sum of the squares, as a float64 [1, 1, 1].
Tensor total_magnitude(std::span<const Tensor> tensors, bool largest);

/// `release`, after a wait for all that the calling rank has queued by the time of the call.
std::function<void()> after_queued_work(const std::function<void()>& release);

}  // namespace tessera::detail::cuda
