#pragma once

#include <vector>

#include <mpi.h>

namespace tessera::detail {

/// Where the ranks of a communicator run.
struct Hosts {
  /// For each rank, the lowest rank on its host.
  std::vector<int> host_of_rank;
  /// This rank's share of the cores that it may run on. Below 1, ranks outnumber cores.
  double cores;
};

/// Collective.
Hosts survey_hosts(MPI_Comm comm);

}  // namespace tessera::detail
