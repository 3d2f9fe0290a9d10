#include "tessera/collectives/nccl/nccl_request.h"

namespace tessera::detail {

NcclRequest::NcclRequest(Ticket ticket, Collective collective, bool any_order)
    : ticket_(std::move(ticket)),
      transfer_(std::in_place, std::move(collective), ticket_.rank,
                static_cast<int>(ticket_.ranks->size()), any_order) {}

void NcclRequest::issue(NcclSession& session, NcclChannel& channel) {
  end_ = session.issue(channel, ticket_, *transfer_, packed_);
}

void NcclRequest::wait() {
  if (!transfer_) return;
  ticket_.mark.advance(FlightEntry::State::awaited);
  end_->hold_back(cuda::Gpu::current().stream());
  transfer_->unpack();
  transfer_.reset();
}

}  // namespace tessera::detail
