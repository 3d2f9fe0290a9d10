#pragma once

#include "tessera/collectives/cuda/gpu_request.h"
#include "tessera/collectives/nccl/nccl_session.h"

namespace tessera::detail {

/// Owns the buffers until the rank's stream is ordered behind the collective. Waiting does no more
/// than that, so the host goes on.
class NcclRequest final : public GpuRequest {
 public:
  /// Packs at once, so that the transfer need not wait for what the rank queues before it is
  /// issued.
  NcclRequest(Ticket ticket, Collective collective, bool any_order);

  void issue(NcclSession& session, NcclChannel& channel);
  /// These need it to be issued.
  void wait() override;
  bool done() override { return end_->has_passed(); }
  /// Until this is false, it must not be destroyed.
  bool needs_buffers() { return transfer_ && !done(); }

 private:
  Ticket ticket_;
  std::optional<NcclTransfer> transfer_;
  cuda::Event packed_{cuda::Gpu::current().stream()};
  std::shared_ptr<const cuda::Event> end_;
};

}  // namespace tessera::detail
