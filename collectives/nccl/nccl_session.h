#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <mutex>
#include <thread>

#include "tessera/collectives/detail/backend.h"
#include "tessera/collectives/detail/wait_clock.h"
#include "tessera/collectives/detail/watchdog.h"
#include "tessera/collectives/nccl/nccl_library.h"
#include "tessera/collectives/nccl/nccl_transfer.h"
#include "tessera/tensor/cuda/gpu.h"

namespace tessera::detail {

/// A communicator of NCCL, and the stream of its work.
struct NcclChannel {
  std::string name;
  std::shared_ptr<cuda::Stream> stream;
  std::future<std::pair<ncclResult_t, ncclComm_t>> joining;
  /// Null until all members have joined.
  ncclComm_t communicator = nullptr;
  bool has_sent_directly = false;
};

/// A rank's NCCL communicators. NCCL has no deadlines, and a rank that waits for its GPU or inside
/// NCCL cannot keep one. So a thread watches what is under way: on an error or at the deadline it
/// ends the job, and aborts the communicators, which ends their kernels.
///
/// The communicators block, since otherwise NCCL would start a thread for every call. An abort is
/// safe only while no other thread is inside NCCL, so a job that ends there does without one.
///
/// The watcher's own calls of CUDA can hang, on a lock of the driver that the rank holds while it
/// waits for a stuck collective. So a watchdog, which calls neither library, watches the watcher.
class NcclSession {
 public:
  explicit NcclSession(Backend& host);
  NcclSession(const NcclSession&) = delete;
  NcclSession& operator=(const NcclSession&) = delete;
  ~NcclSession();

  /// Starts to join on a thread of its own. `key` is the same on all members, and orders the
  /// channels.
  NcclChannel& open(uint64_t key, std::string name, const ncclUniqueId& id, int size, int member,
                    bool for_messages);
  bool has_joined(NcclChannel& channel);

  /// Queues the transfer on the channel's stream behind `packed`, under a deadline, and gives the
  /// event of its end, which goes into the flight record.
  std::shared_ptr<const cuda::Event> issue(NcclChannel& channel, const Ticket& ticket,
                                           const NcclTransfer& transfer, const cuda::Event& packed);
  /// Says that the rank is not stuck, so that its messages may go on waiting for their peers.
  void note_progress();
  [[noreturn]] void give_up(const std::string& what);
  /// Waits for all streams.
  void finish();
  void close();

 private:
  using Lock = std::unique_lock<std::mutex>;

  struct Watched {
    std::string name() const;
    bool is_message() const { return description.is_pairwise(); }

    Ticket ticket;
    Description description;
    /// Null while the rank is inside the call.
    std::shared_ptr<const cuda::Event> end = {};
  };

  void make_room();
  void issue_group(const NcclChannel& channel, const Description& description,
                   const std::vector<NcclCall>& calls);
  void check(ncclResult_t result, const std::function<std::string()>& what);
  void check_communicators(const std::string& what);
  void retire_passed();
  void keep_watch();
  void stop_watching();
  void abort_all();
  void give_up_unanswered();
  void condemn(const Failure& failure);
  [[noreturn]] void fail(const Failure& failure);

  Backend& host_;
  std::shared_ptr<cuda::Gpu> gpu_;
  double timeout_;
  /// For all groups, if NCCL cannot keep the order of launches across streams.
  std::shared_ptr<cuda::Stream> common_stream_;
  /// Held inside NCCL, and to change the channels.
  std::mutex nccl_mutex_;
  std::map<uint64_t, NcclChannel> channels_;
  /// For the rest.
  std::mutex mutex_;
  std::condition_variable alarm_;
  std::deque<Watched> watched_;
  WaitClock oldest_collective_waits_;
  WaitClock rank_is_silent_;
  std::optional<Failure> failure_;
  bool stops_ = false;
  Watchdog watchdog_;
  std::thread thread_;
};

}  // namespace tessera::detail
