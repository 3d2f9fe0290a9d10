#pragma once

#include <functional>
#include <iosfwd>
#include <map>
#include <string>

#include "tessera/collectives/world.h"
#include "tessera/inspect/hardware.h"

namespace tessera {

/// What one rank does in some part of a program, and how long that is estimated to take.
struct Workload {
  /// Of matrix products and attention.
  double flops = 0;
  int64_t collectives = 0;
  int64_t received_bytes = 0;
  double compute_seconds = 0;
  double communication_seconds = 0;
  /// The part of the communication that no computing hides.
  double waiting_seconds = 0;

  double seconds() const { return compute_seconds + waiting_seconds; }
  Workload& operator+=(const Workload& other);
};

/// In bytes.
struct MemoryUse {
  int64_t parameters = 0;
  /// With those that are being reduced.
  int64_t gradients = 0;
  int64_t optimizer = 0;
  /// With all else: gathered weights and temporaries.
  int64_t activations = 0;

  int64_t total() const { return parameters + gradients + optimizer + activations; }
  MemoryUse& operator+=(const MemoryUse& other);
};

struct DryRunReport {
  int ranks = 0;
  int rank = 0;
  Hardware hardware;
  /// The whole program.
  Workload total;
  /// The number of optimizer steps. The next three are of the last, from the end of the one before
  /// or from the making of the optimizer. Without any they are of the whole program.
  int steps = 0;
  Workload step;
  /// By the innermost module's path, and by names such as "tp" or "dp+cp". "" stands for none.
  std::map<std::string, Workload> by_module;
  std::map<std::string, Workload> by_mesh_dim;
  /// What the rank's device holds at the moment that it holds most.
  MemoryUse peak;
  std::map<std::string, MemoryUse> peak_by_module;
  /// Of the last checkpoint that the program saves, or zero: all its files, and its index alone.
  int64_t checkpoint_bytes = 0;
  int64_t checkpoint_index_bytes = 0;
  /// Whether the program has experts or groups of rows, which were all taken to get equally many.
  bool assumes_even_load = false;

  bool fits() const { return peak.total() <= hardware.memory_bytes; }
};

/// As tables, in which modules that differ only by a number share a row.
std::string to_string(const DryRunReport& report);
std::ostream& operator<<(std::ostream& out, const DryRunReport& report);

struct DryRunOptions {
  int rank = 0;
  Hardware hardware = load_hardware("h100");
};

constexpr int kMaxDryRunRanks = 1 << 20;

/// Runs `program` as one rank of `ranks`, with every mesh on `meta`. Nothing is computed or sent,
/// so reading a value is an error; `World::is_dry_run` lets a program step round that.
DryRunReport dry_run(int ranks, const std::function<void(World&)>& program,
                     const DryRunOptions& options = {});

}  // namespace tessera
