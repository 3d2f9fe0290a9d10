#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tessera/collectives/detail/backend.h"
#include "tessera/collectives/detail/job_settings.h"
#include "tessera/collectives/detail/wait_clock.h"
#include "tessera/collectives/messages/schedule.h"
#include "tessera/collectives/messages/transport.h"

namespace tessera::detail {

/// One rank's collective in flight. Each phase runs in rounds, and round k carries the k-th part of
/// each of its pieces. Parts are bounded, so the staging buffer is too and counts fit any
/// transport.
///
/// No round waits for a later one, on any rank. So the member that is furthest behind can always
/// go on, and the rounds cannot deadlock.
class Operation final : public Request {
 public:
  /// Allocates all that it will need, since other threads may drive it.
  Operation(Ticket ticket, Collective&& collective, PartLimits limits);

  const Ticket& ticket() const { return ticket_; }
  const Description& description() const { return description_; }
  bool done() const { return phase_ == phases_.size(); }
  /// The time for which callers have polled it, counting this call.
  double seconds_polled() { return polls_.look(); }

  /// The operation that must be done before this one begins, or null.
  Operation* awaited_operation() const;

  /// Posts the current round. False if there is nothing left to do.
  bool begin_round(Transport& transport);
  bool round_is_complete() const { return open_ == 0; }
  void end_round(Transport& transport);
  /// Whether the current round keeps what it borrows until it ends, and so until its sends have.
  bool holds_loans() const { return !phases_[phase_].reductions.empty(); }

  /// Throws unless the sender called the same collective.
  void check_agreement(const Envelope& envelope) const;
  /// Takes the message if the current round waits for one from its sender.
  bool accept(const Envelope& envelope, const std::byte* enclosed, Transport& transport);
  void transferred() { --open_; }

  /// The world ranks that the current round waits for, who may be waiting for others in turn.
  std::vector<int> awaited_ranks() const;
  /// "all_reduce(float32[3], sum) (collective 4 of the group [0, 1])"
  std::string describe() const;

 private:
  struct Expected {
    int source;
    const Piece* piece;
    std::byte* into;
    bool arrived = false;
    /// Where the data lies instead, if the transport has lent it.
    const std::byte* borrowed = nullptr;
  };

  int world_rank(int member) const { return (*ticket_.ranks)[member]; }
  /// The elements of `region` in the current round, or -1 if it has no part in it.
  int64_t part_size(const Region& region) const;
  /// Sets the sizes of elements and parts to those of `phase`.
  void measure(const Phase& phase);
  int64_t staging_bytes(const Phase& phase) const;
  std::byte* stage(int64_t count);
  Part current_part(const Region& region, bool repeats = false);
  void reduce(const Phase& phase);
  uint64_t shape_digest(const Piece& piece) const;
  std::string describe_place() const;

  Ticket ticket_;
  Description description_;
  Phases phases_;
  PartLimits limits_;
  Tensor staging_;
  WaitClock polls_;

  size_t phase_ = 0;
  /// The bytes of an element and the elements of a part, in the current phase.
  int64_t item_ = 1;
  int64_t part_ = 1;
  /// The first element of the current round's parts.
  int64_t first_ = 0;
  int64_t staged_ = 0;
  int64_t open_ = 0;
  /// Sorted by source, and for each in the order in which it sends them.
  std::vector<Expected> expected_;
};

}  // namespace tessera::detail
