#include "benchmarks/workloads.h"

namespace tessera::benchmarks {

Workloads collective_workloads() { return {}; }

std::shared_ptr<void> start_mpi_if_needed(int /*argc*/, char** /*argv*/) { return nullptr; }

}  // namespace tessera::benchmarks
