#include <algorithm>
#include <optional>

#include "tessera/base/detail/format.h"
#include "tessera/checkpoint/detail/agreement.h"
#include "tessera/checkpoint/detail/entries.h"
#include "tessera/checkpoint/detail/replicas.h"
#include "tessera/checkpoint/detail/save_job.h"

namespace tessera {
namespace {

using namespace detail;

constexpr std::string_view kName = "save_checkpoint";

/// Gives each tensor to those of its replicas that have had the least to write. All ranks come to
/// the same choice, as long as they are shown the same tensors.
class WriterChoice {
 public:
  bool falls_to_caller(const DTensor& x) {
    const Replicas replicas(x);
    std::vector<int64_t>& loads =
        loads_[{replicas.mesh.hash(), MeshDimSet::of(replicas.dims).bits()}];
    loads.resize(replicas.count);
    const auto least = std::ranges::min_element(loads);
    *least += x.numel() * item_size(x.dtype());
    return replicas.own == least - loads.begin();
  }

 private:
  std::map<std::pair<uint64_t, uint32_t>, std::vector<int64_t>> loads_;
};

/// Nothing in `entries` is pending.
Snapshot take_snapshot(const Entries& entries) {
  Snapshot snapshot;
  snapshot.manifest.generators = {RankContext::current().generator};
  for (const auto& [name, entry] : entries.values) {
    snapshot.manifest.values[name] =
        std::visit([](const auto* value) { return IndexedValue(*value); }, entry);
  }
  WriterChoice choice;
  for (const auto& [name, entry] : entries.tensors) {
    const DTensor& x = entry.tensor;
    snapshot.manifest.tensors[name] = {x.dtype(), x.shape()};
    if (x.mesh().is_member() && choice.falls_to_caller(x) && x.local().numel() > 0) {
      snapshot.shards[name] = {x.local().to(Device::cpu).contiguous(), x.local_indices()};
    }
  }
  return snapshot;
}

}  // namespace

void PendingSave::wait() {
  if (const std::shared_ptr<SaveJob> job = std::move(job_)) job->wait();
}

PendingSave save_checkpoint_async(const World& world, const std::string& dir,
                                  const CheckpointState& state) {
  if (world.is_dry_run()) {
    // It has no values, and must leave the real job's checkpoint alone.
    Entries(kName, state, Purpose::save).warn_of_abandoned(world);
    return {};
  }
  SaveJob::finish_running();
  std::optional<Entries> entries;
  on_every_rank(world, [&] { entries.emplace(kName, state, Purpose::save); });
  std::vector<std::string> lines = entries->describe();
  lines.push_back(text("the folder '{}'", dir));
  require_same(world, kName, lines);
  entries->warn_of_abandoned(world);
  reduce_and_compare(world, *entries);
  Snapshot snapshot;
  on_every_rank(world, [&] { snapshot = take_snapshot(*entries); });
  PendingSave pending;
  pending.job_ = SaveJob::start(world, dir, std::move(snapshot));
  return pending;
}

void save_checkpoint(const World& world, const std::string& dir, const CheckpointState& state) {
  save_checkpoint_async(world, dir, state).wait();
}

}  // namespace tessera
