#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <span>
#include <thread>

#include "tessera/collectives/detail/backend.h"
#include "tessera/collectives/detail/wait_clock.h"
#include "tessera/collectives/detail/watchdog.h"
#include "tessera/collectives/nccl/nccl_library.h"
#include "tessera/collectives/nccl/nccl_transfer.h"
#include "tessera/tensor/cuda/gpu.h"

namespace tessera::detail {

/// A rank's NCCL communicators and their stream. NCCL has no deadlines, and a rank that waits for
/// its GPU cannot keep one. So a thread watches what is under way: on an error or at the deadline
/// it aborts the communicators, which ends their kernels, and ends the job.
///
/// An abort is safe only while no other thread is inside NCCL. So the communicators never block,
/// and every call of NCCL holds one mutex.
///
/// The watcher's own calls of CUDA can hang, on a lock of the driver that the rank holds while it
/// waits for a stuck collective. So a watchdog, which calls neither library, watches the watcher.
class NcclSession {
 public:
  explicit NcclSession(Backend& host);
  NcclSession(const NcclSession&) = delete;
  NcclSession& operator=(const NcclSession&) = delete;
  ~NcclSession();

  cudaStream_t stream() const { return stream_.get(); }

  /// Returns when all `ranks` have joined.
  ncclComm_t join(const ncclUniqueId& id, const std::vector<int>& ranks, int member);

  /// Returns when the calls of the transfers are on the stream, as one group.
  void issue(ncclComm_t communicator, std::span<const NcclTransfer* const> transfers,
             std::vector<NcclCall> NcclTransfer::*which);

  /// Gives what has been issued a deadline, and notes its end in the flight record.
  void watch(const Ticket& ticket, const Description& description,
             std::shared_ptr<const cuda::Event> end);
  /// Waits for the stream.
  void finish();
  void close();

 private:
  using Lock = std::unique_lock<std::mutex>;
  using Naming = std::function<std::string()>;

  struct Watched {
    Ticket ticket;
    Description description;
    std::shared_ptr<const cuda::Event> end;
  };

  ncclResult_t state_of(ncclComm_t communicator) const;
  void check(ncclResult_t result, const Naming& what, Lock& lock);
  void wait_until_ready(ncclComm_t communicator, const Naming& what, Lock& lock);
  void retire_passed();
  void keep_watch();
  void stop_watching();
  void abort_all();
  void give_up_unanswered();
  void condemn(const Failure& failure);
  [[noreturn]] void give_up(const std::string& what, Lock& lock);
  [[noreturn]] void fail(const Failure& failure, Lock& lock);

  Backend& host_;
  std::shared_ptr<cuda::Gpu> gpu_;
  cuda::Stream stream_{true};
  double timeout_;
  std::mutex mutex_;
  std::condition_variable alarm_;
  std::map<std::vector<int>, ncclComm_t> communicators_;
  std::deque<Watched> watched_;
  WaitClock oldest_waits_;
  std::optional<Failure> failure_;
  bool stops_ = false;
  Watchdog watchdog_;
  std::thread thread_;
};

}  // namespace tessera::detail
