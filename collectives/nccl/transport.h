#pragma once

#include "tessera/collectives/cuda/gpu_request.h"
#include "tessera/collectives/detail/job_settings.h"

namespace tessera::detail {

/// One rank's collectives over NCCL. They run on one stream in the order in which they were
/// started, which NCCL needs to be the same on all ranks, across groups too.
class NcclTransport {
 public:
  virtual ~NcclTransport() = default;

  /// A group's first collective waits for all members. If any two of them share a GPU, or one has
  /// no NCCL, the group's collectives are staged.
  virtual std::shared_ptr<GpuRequest> start(const Ticket& ticket, Collective&& collective) = 0;
  /// Sends and receives block the stream, so two ranks that both send first would wait forever.
  /// They are held back, and go out together when the rank next waits or starts a collective.
  virtual void issue_messages() = 0;
  /// Waits for all that has been started.
  virtual void finish() = 0;
  /// Once all ranks have finished.
  virtual void close() = 0;
};

/// Null in a build without NCCL.
std::unique_ptr<NcclTransport> make_nccl_transport(Backend& host, const NcclSettings& settings);

}  // namespace tessera::detail
