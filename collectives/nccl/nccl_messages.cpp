#include "tessera/collectives/nccl/nccl_messages.h"

#include "tessera/base/detail/format.h"
#include "tessera/collectives/detail/job_settings.h"

namespace tessera::detail {

class MessageQueue::Message final : public GpuRequest {
 public:
  Message(const MessageQueue& queue, const Ticket& place, const Collective& what)
      : ticket(place),
        collective(what),
        over_nccl(std::make_shared<NcclRequest>(place, what, false)),
        queue_(queue) {}

  void wait() override { issued->wait(); }

  /// As on the CPU, one who keeps asking is waiting.
  bool done() override {
    if (issued && issued->done()) return true;
    if (polled_.look() > queue_.timeout_) {
      ticket.mark.advance(FlightEntry::State::awaited);
      queue_.host_.fail_job({text("rank {} gave up after {} s (TESSERA_TIMEOUT) in {}",
                                  queue_.host_.rank(), queue_.timeout_, describe()),
                             true});
    }
    return false;
  }

  std::string describe() const {
    return text("{} {} rank {}", collective.description, queue_.sends_ ? "to" : "from",
                queue_.peer_);
  }

  Ticket ticket;
  Collective collective;
  std::shared_ptr<NcclRequest> over_nccl;
  std::optional<Agreement> agreement;
  std::shared_ptr<GpuRequest> issued;

 private:
  const MessageQueue& queue_;
  WaitClock polled_;
};

MessageQueue::MessageQueue(Backend& host, const Ticket& ticket, const Collective& first,
                           std::function<NcclSession&()> session)
    : host_(host),
      session_(std::move(session)),
      timeout_(timeout_seconds()),
      key_(ticket.queue),
      sends_(!first.sends.empty()),
      peer_((*ticket.ranks)[(sends_ ? first.sends : first.receives)[0].peer]) {
  handshake_.emplace(host, key_,
                     sends_ ? std::vector{host.rank(), peer_} : std::vector{peer_, host.rank()},
                     sends_ ? 0 : 1);
}

std::shared_ptr<GpuRequest> MessageQueue::post(const Ticket& ticket, const Collective& collective,
                                               bool checks_agreement) {
  const auto& message = held_.emplace_back(std::make_shared<Message>(*this, ticket, collective));
  if (checks_agreement) message->agreement.emplace(host_, ticket, collective);
  return message;
}

bool MessageQueue::has_started() {
  if (handshake_) {
    if (!handshake_->done()) return false;
    const std::optional<ncclUniqueId> id = handshake_->wait();
    handshake_.reset();
    if (id)
      channel_ = &session_().open(key_, text("the start of NCCL with rank {}", peer_), *id, 2,
                                  sends_ ? 0 : 1, true);
  }
  return channel_ == nullptr || session_().has_joined(*channel_);
}

void MessageQueue::advance() {
  if (under_way_ && !under_way_->needs_buffers()) under_way_.reset();
  for (; !held_.empty() && !under_way_ && has_started(); held_.pop_front()) {
    Message& message = *held_.front();
    if (message.agreement) {
      if (!message.agreement->done()) return;
      message.agreement->verify();
    }
    const Collective collective =
        std::exchange(message.collective, {message.collective.description});
    std::shared_ptr<NcclRequest> request = std::move(message.over_nccl);
    if (channel_ == nullptr) {
      message.issued = start_staged(host_, message.ticket, collective);
      continue;
    }
    request->issue(session_(), *channel_);
    message.issued = under_way_ = std::move(request);
  }
}

std::string MessageQueue::describe_held() const { return held_.front()->describe(); }

}  // namespace tessera::detail
