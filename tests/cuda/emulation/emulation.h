#pragma once

// GPUs emulated on the CPU, for tests. These files stand in for the CUDA runtime, cuBLAS and NCCL
// at link time, and are as unkind as the documented contracts allow:
//
// - A stream runs only as far as something waits for it, and only once something does.
// - New memory is filled with NaN, and a write beyond either end is found when it is freed.
// - A device address crashes the host. Only queued work gets the real one.
// - Shared memory starts as NaN, and an asynchronous copy arrives only when it is waited for.
// - A warpgroup's product reads its operands only when it is waited for.
// - A call that breaks a contract ends the process.
//
// EMULATED_GPUS is their number, 8 unless it is set. EMULATED_MOST_BLOCKS shrinks every grid, so
// that small tests reach the loops by which kernels take on work that is too much for one grid.
// With EMULATED_AMPERE they lack Hopper's products and its large shared memory.
// EMULATED_MIG makes them instances of one GPU, and EMULATED_NCCL is the version that NCCL reports.

#include <atomic>
#include <cstdint>
#include <string>
#include <vector>

namespace emulation {

/// Reports a broken contract and aborts, unless a test expects one.
void violation(const std::string& what);

/// While it lives, violations are listed here.
class ExpectedViolations {
 public:
  ExpectedViolations();
  ExpectedViolations(const ExpectedViolations&) = delete;
  ExpectedViolations& operator=(const ExpectedViolations&) = delete;
  ~ExpectedViolations();

  std::string text;
};

/// What tests can watch and bring about.
struct Controls {
  /// Calls in which the host waited for the GPU.
  std::atomic<int64_t> host_waits = 0;
  std::atomic<int64_t> device_allocations = 0;
  std::atomic<int64_t> downloaded_bytes = 0;
  /// Kernels, products, copies and fills that were queued, without NCCL's.
  std::atomic<int64_t> launches = 0;
  std::atomic<int64_t> tensor_core_products = 0;
  std::atomic<int64_t> nccl_groups = 0;
  std::atomic<int64_t> nccl_communicators = 0;
  /// A bit for each member that ncclSend has been given, and the bytes of the last reduction's
  /// type.
  std::atomic<uint64_t> nccl_direct_peers = 0;
  std::atomic<int64_t> nccl_reduced_item = 0;

  std::atomic<int64_t> memory_of_a_gpu = int64_t{4} << 30;
  /// Makes cudaStreamWaitEvent do nothing, as if the program had forgotten it.
  std::atomic<bool> drops_event_waits = false;
  /// Makes every communicator report an asynchronous error, and stop.
  std::atomic<bool> network_is_down = false;
  /// Makes ncclGroupEnd wait, as it does while it connects to a peer that never calls.
  std::atomic<bool> nccl_calls_block = false;
  /// Makes the tensor cores leave out a term of each sum.
  std::atomic<bool> tensor_cores_are_wrong = false;
  /// Makes cudaEventQuery wait, as if another thread held the driver's lock.
  std::atomic<bool> driver_is_locked = false;
};
inline constinit Controls controls;

/// The sizes that cudaMalloc has been asked for since the last call.
std::vector<int64_t> take_allocations();

}  // namespace emulation
