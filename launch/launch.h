#pragma once

#include <functional>

#include "tessera/collectives/launcher.h"
#include "tessera/collectives/simulate.h"

namespace tessera {

struct LaunchOptions {
  /// How many ranks to simulate where there is no launcher. Zero means `TESSERA_RANKS`, or else 1.
  int simulated_ranks = 0;
  SimulateOptions simulation = {};
  /// For a program that makes a `preemption::StopRequests`: a request that comes earlier, as while
  /// the model loads, is kept for it and does not end the process.
  bool takes_stop_requests = false;
};

/// Runs `program` on every rank: over MPI under a launcher, and else in the simulator, or as a dry
/// run if `TESSERA_DRY_RUN` asks. Returns the exit status for `main`. If a rank throws, the first
/// cause is printed once and all ranks end with status 1; under MPI this then does not return.
/// After an agreed stop request the status is 75.
int launch(int argc, char** argv, const std::function<void(World&)>& program,
           const LaunchOptions& options = {});

namespace detail {
/// Behind <tessera/interop/mpi.h>.
int launch_on_communicator(int fortran_handle, const std::function<void(World&)>& program);
}  // namespace detail

}  // namespace tessera
