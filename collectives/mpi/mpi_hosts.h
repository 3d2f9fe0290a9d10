#pragma once

#include <vector>

#include "tessera/collectives/mpi/mpi_shared_segment.h"

namespace tessera::detail {

/// Where the ranks of a communicator run.
struct Hosts {
  /// For each rank, the lowest rank on its host.
  std::vector<int> host_of_rank;
  /// This rank's share of the cores that it may run on. Below 1, ranks outnumber cores.
  double cores;
  /// Null if the rank is alone on its host, or shared memory is short or unwanted.
  std::shared_ptr<SharedSegment> segment = {};
};

/// Collective.
Hosts survey_hosts(MPI_Comm comm, uint64_t job, bool wants_segment);

}  // namespace tessera::detail
