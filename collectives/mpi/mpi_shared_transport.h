#pragma once

#include <deque>
#include <map>

#include "tessera/collectives/mpi/mpi_hosts.h"
#include "tessera/collectives/mpi/mpi_transport.h"
#include "tessera/collectives/shared_memory/streaming_choice.h"

namespace tessera::detail {

/// Carries messages within a host through its segment, and leaves the others to MPI. A sender packs
/// its data straight into its outbox, and the receiver unpacks or reduces it from there. If the
/// outbox is full, MPI carries the data, so no message ever waits for an unrelated one to be read.
class SharedTransport final : public Transport {
 public:
  SharedTransport(MpiTransport& mpi, const Hosts& hosts, int rank);

  bool send(int to, Envelope envelope, const Part& part, Operation& operation) override;
  bool fetch(const Envelope& envelope, std::byte* into, Operation& operation) override {
    return mpi_.fetch(envelope, into, operation);
  }
  const std::byte* borrow(const Envelope& envelope) override;
  void give_back(const std::byte* data) override { Outbox::remove_reader(data); }
  void finished(Operation& /*operation*/) override {}

  /// Hands what has arrived or completed to the engine. False if there was nothing.
  bool poll(Engine& engine);
  bool busy() const { return mpi_.busy() || !backlog_.empty() || !unread_.empty(); }

 private:
  /// A message that found the inbox full, and the operation that counts it, if any.
  struct QueuedMessage {
    Envelope envelope;
    std::vector<std::byte> enclosed;
    Operation* operation;
  };
  /// Data whose operation waits until it has been read.
  struct Unread {
    const std::byte* data;
    Operation* operation;
  };

  /// The data in the outbox with one more reader, or null if there is no room.
  const std::byte* lend(const Envelope& envelope, const Part& part);
  void pack_large(const Part& part, int64_t bytes, std::byte* room);
  bool post(int place, const Envelope& envelope, const Part& part, Operation* operation);
  bool send_backlog(Engine& engine);
  bool collect_receipts(Engine& engine);

  MpiTransport& mpi_;
  const SharedSegment* segment_;
  /// For each world rank its place in the segment, or -1.
  std::vector<int> places_;
  bool is_only_host_;
  int turns_without_mpi_ = 0;
  Inbox* inbox_ = nullptr;
  std::byte* outbox_memory_ = nullptr;
  Outbox outbox_{nullptr};
  StreamingChoice streaming_;
  const std::byte* last_lent_ = nullptr;
  std::vector<uint64_t> known_heads_;
  std::map<int, std::deque<QueuedMessage>> backlog_;
  std::vector<Unread> unread_;
};

}  // namespace tessera::detail
