#pragma once

// What the members of a group agree on over the host before NCCL moves their data.

#include <optional>

#include "tessera/collectives/detail/backend.h"
#include "tessera/collectives/nccl/nccl_library.h"

namespace tessera::detail {

/// Finds out whether some ranks can have a communicator. All of them make one with the same `key`.
class NcclHandshake {
 public:
  NcclHandshake(Backend& host, uint64_t key, const std::vector<int>& ranks, int member,
                std::shared_ptr<const MemberTree> tree = {});

  bool done() const { return host_.has_ended(*request_); }
  /// The communicator's id. If they cannot have one, it says why on stderr, once.
  std::optional<ncclUniqueId> wait() const;

 private:
  Backend& host_;
  std::vector<int> ranks_;
  int member_;
  Tensor table_;
  std::shared_ptr<Request> request_;
};

/// NCCL compares nothing, so members that call different things hang or get garbage. This tells
/// each peer what the rank is calling, at the price of a round trip between the hosts.
class Agreement {
 public:
  Agreement(Backend& host, const Ticket& ticket, const Collective& collective);

  bool done() const { return host_.has_ended(*request_); }
  /// Waits for the peers, and ends the job if one differs.
  void verify();

 private:
  struct Summary {
    Description description;
    /// Of the piece from the summary's writer to its reader.
    int64_t count;
    uint64_t shape_digest;
  };

  static Summary summarize(const Description& description, const std::vector<Piece>& pieces,
                           int peer);

  Backend& host_;
  Ticket ticket_;
  std::vector<std::pair<int, Summary>> expected_;
  Tensor arriving_;
  std::shared_ptr<Request> request_;
};

}  // namespace tessera::detail
