#pragma once

#include "tests/cuda/emulation/emulation.h"
#include "tests/cuda/support.h"

namespace tessera::testing {

using emulation::controls;

/// The counters are the process's, so simulated ranks would mix theirs up.
inline bool has_nccl(World& world) {
  controls.nccl_reduced_item = 0;
  world.communicator().all_reduce(Tensor::full({1}, 1, DType::int64, Device::cuda)).wait();
  return controls.nccl_reduced_item > 0;
}

/// By how much `counter` grows during `work`.
inline int64_t growth(const std::atomic<int64_t>& counter, const std::function<void()>& work) {
  const int64_t before = counter;
  work();
  return counter - before;
}

}  // namespace tessera::testing
