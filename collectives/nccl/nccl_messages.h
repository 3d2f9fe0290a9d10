#pragma once

#include <deque>

#include "tessera/collectives/nccl/nccl_handshake.h"
#include "tessera/collectives/nccl/nccl_request.h"

namespace tessera::detail {

/// The messages from one rank to another, as either end sees them. Any order of sends, receives and
/// waits that works on the CPU works here, although NCCL launches all kernels in the order of the
/// calls:
///
/// - A message is held back while the channel is starting, and while the one before it has neither
///   ended nor been waited for. Queued behind that one, it would block every later launch.
/// - While any message is held, the rank's waits block the host, as on the CPU, and issue it as
///   soon as they can. So nothing that depends on a held message gets ahead of it.
///
/// For example, two ranks each call send(a), send(b), receive(a), receive(b) and then wait. Both
/// a's go at once, and the first wait issues the b's when those have ended. In the usual order,
/// with a wait before the next message in the same direction, nothing is held and the host runs
/// ahead.
class MessageQueue {
 public:
  /// From the first message. `session` makes the session when it is first needed.
  MessageQueue(Backend& host, const Ticket& ticket, const Collective& first,
               std::function<NcclSession&()> session);

  std::shared_ptr<GpuRequest> post(const Ticket& ticket, const Collective& collective,
                                   bool checks_agreement);
  /// Never waits for the peer.
  void advance();
  bool holds_any() const { return !held_.empty(); }
  /// "send(float32[4]) to rank 2"
  std::string describe_held() const;

 private:
  class Message;

  bool has_started();

  Backend& host_;
  std::function<NcclSession&()> session_;
  double timeout_;
  uint64_t key_;
  bool sends_;
  int peer_;
  std::optional<NcclHandshake> handshake_;
  /// After the handshake, null if the messages are staged.
  NcclChannel* channel_ = nullptr;
  std::deque<std::shared_ptr<Message>> held_;
  /// The last one issued, until it has ended or been waited for.
  std::shared_ptr<NcclRequest> under_way_;
};

}  // namespace tessera::detail
