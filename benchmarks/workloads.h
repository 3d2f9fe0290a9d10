#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "tessera/mesh/device_mesh.h"
#include "tessera/placements/hardware.h"

namespace tessera::benchmarks {

/// Where a workload runs.
struct Bench {
  World& world;
  Device device;

  DeviceMesh mesh(const std::vector<MeshDim>& dims = {-1}) const {
    return {world, dims, {.device = device}};
  }

  /// After one call to warm up: the median over `rounds` of the seconds for each of `inner` calls.
  double median_seconds(const std::function<void()>& work, int inner = 1, int rounds = 5) const;

  /// The same for a simulated mesh, from its first rank's start to its last one's end. Each rank
  /// calls `prepare` once, and gets its work.
  double median_seconds_simulated(
      const Shape& mesh_shape,
      const std::function<std::function<void()>(const DeviceMesh&)>& prepare, int inner = 1) const;
};

struct Result {
  double seconds;
  /// Over all ranks: the arithmetic or the bytes that it cannot do without, whichever bounds it.
  double work = 0;
};

/// By name. docs/benchmarks.md says what they do.
using Workloads = std::map<std::string, std::function<Result(const Bench&)>>;

/// The floor of arithmetic: nothing but multiply-adds, on registers.
Result multiply_adds(const Bench& bench);

/// The rates that each rank reaches while all work at once. What cannot be measured, such as the
/// network from one host, stays as the device's preset has it.
Hardware calibrate(const Bench& bench);

/// A workload that calls MPI beside Tessera's own thread needs MPI started for several threads. If
/// the arguments name one, this does so, and MPI ends with the result.
std::shared_ptr<void> start_mpi_if_needed(int argc, char** argv);

Workloads attention_workloads();
Workloads collective_workloads();
Workloads engine_workloads();
Workloads expert_workloads();
Workloads field_workloads();
Workloads floor_workloads();
Workloads graph_workloads();
Workloads indexing_workloads();
Workloads model_workloads();
Workloads redistribution_workloads();

}  // namespace tessera::benchmarks
