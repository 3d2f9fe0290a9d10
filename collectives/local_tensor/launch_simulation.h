#pragma once

#include "tessera/collectives/simulate.h"

namespace tessera::detail {

/// The messages that one rank has sent and received.
struct MessageCounts {
  int64_t sent = 0;
  int64_t received = 0;
  int64_t received_bytes = 0;
  int64_t bytes_from_other_hosts = 0;
};

/// Simulates `program`, and gives what it cost each rank.
std::vector<MessageCounts> count_messages(int ranks, const std::function<void(World&)>& program,
                                          const SimulateOptions& options = {});

/// A simulation that is the whole process: a failure or a signal leaves the flight records on disk.
/// It prints a failure, and returns the exit status.
int launch_simulation(int ranks, const std::string& program_name,
                      const std::function<void(World&)>& program, const SimulateOptions& options);

}  // namespace tessera::detail
