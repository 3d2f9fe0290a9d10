#include "tessera/tensor/cuda/deferred_checks.h"

#include <algorithm>

#include "tessera/base/detail/format.h"
#include "tessera/tensor/detail/kernels.h"

namespace tessera::detail::cuda {

Check DeferredChecks::add(std::string_view words, bool of_indices) {
  if (open_.empty()) fault_ = Tensor::zeros({sizeof(Fault)}, DType::uint8, Device::cuda);
  auto found = std::ranges::find_if(open_, [&](const Open& open) {
    return open.words == words && open.of_indices == of_indices;
  });
  if (found == open_.end()) found = open_.insert(found, {std::string(words), of_indices});
  return {output<Fault>(fault_), static_cast<int>(found - open_.begin()) + 1};
}

void DeferredChecks::resolve(cudaStream_t stream) {
  if (open_.empty()) return;
  const std::vector<Open> open = std::exchange(open_, {});
  const Tensor on_gpu = std::exchange(fault_, {});
  Fault fault{};
  check(cudaMemcpyAsync(&fault, on_gpu.bytes(), sizeof fault, cudaMemcpyDeviceToHost, stream),
        "queued work");
  check(cudaStreamSynchronize(stream), "queued work");
  if (fault.check == 0) return;
  constexpr std::string_view kLate = "(the GPU found this earlier; results since then are void)";
  const Open& failed = open.at(fault.check - 1);
  if (!failed.of_indices) fail("{} {}", failed.words, kLate);
  fail("{}: the index {} is out of range; it must be at least 0 and below {} {}", failed.words,
       fault.index, fault.extent, kLate);
}

}  // namespace tessera::detail::cuda
