#pragma once

// What to say when simulated ranks do not go on.

#include <span>
#include <string>

#include "tessera/collectives/flight/records.h"
#include "tessera/collectives/flight/store.h"
#include "tessera/collectives/local_tensor/scheduler.h"
#include "tessera/collectives/messages/operation.h"

namespace tessera::detail {

/// The simulation's ranks, under its lock.
struct StallAnalysis {
  const Scheduler& scheduler;
  /// For each rank what it waits in, or null.
  std::span<const Operation* const> awaited;
  FlightStore& store;

  std::vector<int> ranks_that_are(Scheduler::State state) const;
  /// With each rank's latest entries.
  FlightRecords records() const;
  /// One sentence on who is at fault.
  std::string find_cause() const;
  std::string describe_deadlock() const;
  /// For running ranks that have kept the others back for `seconds`. It ends their records.
  std::string blame_running_ranks(double seconds) const;
};

}  // namespace tessera::detail
