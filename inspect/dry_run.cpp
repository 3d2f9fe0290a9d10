#include "tessera/inspect/dry_run.h"

#include "tessera/base/detail/format.h"
#include "tessera/checkpoint/detail/foreseen_size.h"
#include "tessera/collectives/dry_run/dry_backend.h"
#include "tessera/inspect/detail/memory_tracker.h"
#include "tessera/inspect/detail/work_estimator.h"
#include "tessera/tensor/detail/local_groups.h"
#include "tessera/tensor/meta/meta_kernels.h"

namespace tessera {

Workload& Workload::operator+=(const Workload& other) {
  flops += other.flops;
  collectives += other.collectives;
  received_bytes += other.received_bytes;
  compute_seconds += other.compute_seconds;
  communication_seconds += other.communication_seconds;
  waiting_seconds += other.waiting_seconds;
  return *this;
}

MemoryUse& MemoryUse::operator+=(const MemoryUse& other) {
  parameters += other.parameters;
  gradients += other.gradients;
  optimizer += other.optimizer;
  activations += other.activations;
  return *this;
}

DryRunReport dry_run(int ranks, const std::function<void(World&)>& program,
                     const DryRunOptions& options) {
  if (ranks < 1 || ranks > kMaxDryRunRanks) {
    detail::fail("dry_run: {} ranks; a world has 1 to {}", ranks, kMaxDryRunRanks);
  }
  if (options.rank < 0 || options.rank >= ranks) {
    detail::fail("dry_run: there is no rank {} in a world of {}", options.rank, ranks);
  }
  const Hardware& hardware = options.hardware;
  detail::check_hardware(hardware, "dry_run");
  RankContext context;
  const RankContext::Scope scope(context);
  context.is_dry_run = true;
  detail::set_own_hardware(hardware);
  detail::count_meta_kernels(hardware.device);
  detail::WorkEstimator work(hardware, options.rank);
  detail::MemoryTracker memory;
  World world(
      detail::make_dry_backend(options.rank, ranks, hardware.ranks_per_host, hardware.device));
  program(world);
  DryRunReport report{.ranks = ranks, .rank = options.rank, .hardware = hardware};
  work.fill_in(report);
  memory.fill_in(report);
  const auto& checkpoint = context.state<detail::ForeseenCheckpoint>();
  report.checkpoint_bytes = checkpoint.bytes;
  report.checkpoint_index_bytes = checkpoint.index_bytes;
  report.assumes_even_load = context.state<detail::local::AssumedLoad>().is_even;
  return report;
}

}  // namespace tessera
