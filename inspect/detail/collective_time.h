#pragma once

#include <map>

#include "tessera/base/detail/events.h"
#include "tessera/collectives/messages/member_tree.h"
#include "tessera/placements/hardware.h"

namespace tessera::detail {

/// The time that one rank's collectives take, by the algorithms that run on its hardware: Tessera's
/// own on CPUs, and NCCL's on GPUs.
class CollectiveTime {
 public:
  CollectiveTime(const Hardware& hardware, int rank) : hardware_(hardware), rank_(rank) {}

  double seconds_for(const CollectiveEvent& collective);

 private:
  /// A group as its hosts hold it.
  struct Spread {
    MemberTree tree;
    int hosts;
    /// The members on the rank's own host, itself included.
    int near;
  };

  const Spread& spread_of(std::span<const int> ranks);
  /// For `bytes` over a link, without its latency.
  double transfer(bool crosses_hosts, double bytes) const;
  double latency(bool crosses_hosts) const;
  double direct(const Spread& group, double bytes) const;
  double on_cpus(const CollectiveEvent& collective, const Spread& group) const;
  double on_gpus(const CollectiveEvent& collective, const Spread& group) const;

  const Hardware& hardware_;
  int rank_;
  /// By a hash of the group's ranks.
  std::map<uint64_t, Spread> spreads_;
};

}  // namespace tessera::detail
