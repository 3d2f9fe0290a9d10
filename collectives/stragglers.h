#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace tessera {

/// Which ranks the others waited for, and how long.
struct StragglerReport {
  struct Straggler {
    int rank = 0;
    /// "process 4711 on node3"
    std::string process;
    /// The collectives and messages in which others were blocked until it came.
    int64_t times = 0;
    /// The longest of their waits in each of those, added up.
    double seconds = 0;
    /// The ranks that waited, in ascending order.
    std::vector<int> waiting_ranks;
    /// The longest single wait, and where it was.
    double longest_seconds = 0;
    std::string longest_at;
    /// How long it waited for others itself. If that is as long, it only passes a delay on.
    double own_waiting_seconds = 0;
  };

  /// The collectives and messages of which all members' records tell, and the time that they span.
  int64_t collectives = 0;
  double seconds = 0;
  /// The one that was waited for longest comes first.
  std::vector<Straggler> stragglers;
  /// On records that are missing or cannot be read.
  std::vector<std::string> notes;
};

/// From the flight records in `folder`, of a job that has ended or still runs.
StragglerReport find_stragglers(const std::string& folder);

/// As a table of the ten that were waited for longest.
std::string to_string(const StragglerReport& report);

}  // namespace tessera
