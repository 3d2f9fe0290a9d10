#pragma once

#include "tessera/collectives/launch.h"

namespace tessera::detail {

/// Starts MPI, runs the program and ends MPI. It throws only for what goes wrong on every rank
/// before the program starts; after that, a failure ends the process.
void run_over_mpi(const Launcher& launcher, const std::string& program_name,
                  const std::function<void(World&)>& program);

}  // namespace tessera::detail
