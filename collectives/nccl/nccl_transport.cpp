#include "tessera/base/error.h"
#include "tessera/collectives/detail/ending.h"
#include "tessera/collectives/nccl/nccl_handshake.h"
#include "tessera/collectives/nccl/nccl_session.h"
#include "tessera/collectives/nccl/transport.h"
#include "tessera/tensor/cuda/cuda_kernels.h"

namespace tessera::detail {
namespace {

using cuda::Event;
using cuda::Gpu;

/// Owns the buffers until the rank's stream is ordered behind the collective. Waiting does no more
/// than that, so the host goes on.
struct NcclRequest final : GpuRequest {
  NcclRequest(Ticket place, Collective collective, bool any_order)
      : ticket(std::move(place)),
        transfer(std::in_place, std::move(collective), ticket.rank,
                 static_cast<int>(ticket.ranks->size()), any_order) {}

  ~NcclRequest() override {
    if (!transfer || !end) return;
    try {
      const cuda::DeviceScope scope(gpu->index());
      end->hold_back(gpu->stream());
    } catch (const Error& error) {
      gpu->condemn(error.what());
    }
  }

  void wait() override {
    if (!transfer) return;
    ticket.mark.advance(FlightEntry::State::awaited);
    end->hold_back(Gpu::current().stream());
    transfer->unpack();
    transfer.reset();
  }

  bool done() override { return end->has_passed(); }

  std::shared_ptr<Gpu> gpu = Gpu::current().shared_from_this();
  Ticket ticket;
  std::optional<NcclTransfer> transfer;
  Event packed{gpu->stream()};
  std::shared_ptr<const Event> end;
};

/// A send or receive. Until it is issued, it may not be known whether its two ranks can use NCCL.
struct Message final : GpuRequest {
  /// It is packed at once, so that it need not wait for what the rank queues before it is issued.
  Message(const Ticket& ticket, const Collective& what)
      : collective(what), over_nccl(std::make_shared<NcclRequest>(ticket, what, false)) {}

  void wait() override { issued->wait(); }
  bool done() override { return issued->done(); }

  Collective collective;
  std::shared_ptr<NcclRequest> over_nccl;
  std::shared_ptr<GpuRequest> issued;
};

using Messages = std::vector<std::shared_ptr<Message>>;

class LibraryTransport final : public NcclTransport {
 public:
  LibraryTransport(Backend& host, const NcclSettings& settings)
      : host_(host), settings_(settings) {}

  std::shared_ptr<GpuRequest> start(const Ticket& ticket, Collective&& collective) override {
    if (collective.is_pairwise()) return or_end_job([&] { return hold(ticket, collective); });
    issue_messages();
    ncclComm_t communicator =
        or_end_job([&] { return communicator_of(*ticket.ranks, ticket.rank); });
    if (communicator == nullptr) return start_staged(host_, ticket, collective);
    return or_end_job([&] {
      if (settings_.checks_agreement) Agreement(host_, ticket, collective).verify();
      auto request =
          std::make_shared<NcclRequest>(ticket, std::move(collective), settings_.sums_in_any_order);
      issue(communicator, {request});
      return request;
    });
  }

  /// Each pair of ranks has a communicator, and its messages block the stream. Taking the peers in
  /// order puts all pairs of the job in one order, so that no ranks wait for each other in a
  /// circle.
  void issue_messages() override {
    or_end_job([&] {
      for (const auto& [peer, messages] : std::exchange(held_, {})) issue_to(peer, messages);
    });
  }

  void finish() override {
    issue_messages();
    if (session_) session_->finish();
  }

  void close() override {
    if (session_) session_->close();
  }

 private:
  /// NCCL matches calls by their order alone. If a rank could catch an error here and go on, its
  /// next call would meet the one that it has left out.
  template <class Step>
  std::invoke_result_t<Step> or_end_job(const Step& step) {
    try {
      return step();
    } catch (const std::exception& error) {
      host_.fail_job({about_rank(host_.rank(), error.what())});
      throw;
    }
  }

  std::shared_ptr<GpuRequest> hold(const Ticket& ticket, const Collective& collective) {
    const Piece& piece = (collective.sends.empty() ? collective.receives : collective.sends)[0];
    const auto message = std::make_shared<Message>(ticket, collective);
    return held_[(*ticket.ranks)[piece.peer]].emplace_back(message);
  }

  void issue_to(int peer, const Messages& messages) {
    const int own = host_.rank();
    const int member = own < peer ? 0 : 1;
    ncclComm_t communicator = communicator_of({std::min(own, peer), std::max(own, peer)}, member);
    std::vector<std::shared_ptr<NcclRequest>> requests;
    std::vector<Agreement> agreements;
    for (const auto& message : messages) {
      const Collective collective = std::exchange(message->collective, {});
      const std::shared_ptr<NcclRequest> request = std::move(message->over_nccl);
      if (communicator == nullptr) {
        message->issued = start_staged(host_, request->ticket, collective);
        continue;
      }
      if (settings_.checks_agreement) agreements.emplace_back(host_, request->ticket, collective);
      for (NcclCall& call : request->transfer->calls) call.peer = 1 - member;
      message->issued = requests.emplace_back(request);
    }
    for (Agreement& agreement : agreements) agreement.verify();
    if (communicator != nullptr) issue(communicator, requests);
  }

  void issue(ncclComm_t communicator, const std::vector<std::shared_ptr<NcclRequest>>& requests) {
    NcclSession& session = *session_;
    std::vector<const NcclTransfer*> transfers;
    for (const auto& request : requests) {
      request->packed.hold_back(session.stream());
      transfers.push_back(&*request->transfer);
    }
    session.issue(communicator, transfers, &NcclTransfer::calls);
    for (const NcclTransfer* transfer : transfers) {
      if (const auto& reduction = transfer->reduction) {
        cuda::combine_rows(transfer->description().op, reduction->terms, reduction->out,
                           session.stream());
      }
    }
    session.issue(communicator, transfers, &NcclTransfer::later_calls);
    const auto end = std::make_shared<const Event>(session.stream());
    for (const auto& request : requests) {
      request->end = end;
      session.watch(request->ticket, request->transfer->description(), end);
    }
  }

  /// Null if the group's collectives are staged.
  ncclComm_t communicator_of(const std::vector<int>& ranks, int member) {
    // NCCL takes the calling thread's GPU.
    Gpu::current();
    if (const auto known = communicators_.find(ranks); known != communicators_.end())
      return known->second;
    const std::optional<ncclUniqueId> id = meet_for_nccl(host_, ranks, member);
    if (id && !session_) session_ = std::make_unique<NcclSession>(host_);
    return communicators_[ranks] = id ? session_->join(*id, ranks, member) : nullptr;
  }

  Backend& host_;
  NcclSettings settings_;
  std::unique_ptr<NcclSession> session_;
  std::map<std::vector<int>, ncclComm_t> communicators_;
  /// By the peer's world rank.
  std::map<int, Messages> held_;
};

}  // namespace

std::unique_ptr<NcclTransport> make_nccl_transport(Backend& host, const NcclSettings& settings) {
  return std::make_unique<LibraryTransport>(host, settings);
}

}  // namespace tessera::detail
