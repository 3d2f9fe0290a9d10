#pragma once

#include <functional>

#include "tessera/collectives/cuda/gpu_request.h"
#include "tessera/collectives/detail/job_settings.h"

namespace tessera::detail {

/// One rank's collectives and messages over NCCL. Each group has a stream, and so has each
/// direction of messages between two ranks. NCCL launches them in the order of the calls, so all
/// ranks must start their collectives in one order, across groups too. Messages may come in any
/// order.
class NcclTransport {
 public:
  virtual ~NcclTransport() = default;

  /// A group's first collective waits for all members. If any two of them share a GPU, or one has
  /// no NCCL, the group's collectives are staged.
  virtual std::shared_ptr<GpuRequest> start(const Ticket& ticket, Collective&& collective) = 0;
  /// Issues the messages that have been held back, as far as it can without waiting.
  virtual void advance() = 0;
  /// Comes before every wait, and does the same until nothing is held or the wait would be over.
  virtual void advance_until(const std::function<bool()>& done) = 0;
  /// Waits for all that has been started.
  virtual void finish() = 0;
  /// Once all ranks have finished.
  virtual void close() = 0;
};

/// Null in a build without NCCL.
std::unique_ptr<NcclTransport> make_nccl_transport(Backend& host, const NcclSettings& settings);

}  // namespace tessera::detail
