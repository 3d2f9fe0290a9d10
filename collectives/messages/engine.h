#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "tessera/collectives/messages/operation.h"

namespace tessera::detail {

/// One rank's progress engine: it matches messages with the queued collectives and drives them.
/// The back end holds a lock around every call. After a call has thrown, none may follow.
class Engine {
 public:
  Engine(Transport& transport, PartLimits limits) : transport_(transport), limits_(limits) {}

  /// Needs no lock, and must run on the rank's own thread.
  std::shared_ptr<Operation> prepare(Ticket ticket, Collective&& collective) const;

  void start(const std::shared_ptr<Operation>& operation);
  /// `enclosed` need only last for the call.
  void deliver(const Envelope& envelope, const std::byte* enclosed);
  void transferred(Operation& operation);

  /// An operation that has begun and is not done, if there is any.
  std::shared_ptr<Operation> unfinished() const;
  /// Says what is wrong if another rank has sent something that rank `own` never asked for.
  std::optional<std::string> unclaimed_mail(int own) const;

 private:
  struct QueuedMessage {
    Envelope envelope;
    std::vector<std::byte> enclosed;
  };
  /// One place in a queue: the operation once it has started, and messages that came early.
  struct Slot {
    std::shared_ptr<Operation> operation;
    std::vector<QueuedMessage> unexpected;
    /// The operations that begin when this one is done.
    std::vector<Operation*> followers;
  };
  using Slots = std::map<std::pair<uint64_t, uint64_t>, Slot>;

  Slots::iterator slot_of(const Operation& operation);
  void begin(Slots::iterator at);
  bool begin_round(Slot& slot);
  void drive(Slots::iterator at);

  Transport& transport_;
  PartLimits limits_;
  Slots slots_;
};

}  // namespace tessera::detail
