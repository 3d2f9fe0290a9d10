#include <algorithm>
#include <optional>

#include "tessera/base/detail/format.h"
#include "tessera/checkpoint/detail/agreement.h"
#include "tessera/checkpoint/detail/entries.h"
#include "tessera/checkpoint/detail/save_job.h"
#include "tessera/mesh/detail/common_mesh.h"

namespace tessera {
namespace {

using namespace detail;

constexpr std::string_view kName = "save_checkpoint";

/// Gives each tensor to those of its replicas that have had the least to write. All ranks come to
/// the same choice, as long as they are shown the same tensors.
class WriterChoice {
 public:
  /// `all` is the tensor's mesh with its other slices.
  bool falls_to_caller(const DTensor& x, const DeviceMesh& all) {
    const int added = all.ndim() - x.mesh().ndim();
    Dims replicating;
    for (int dim = 0; dim < all.ndim(); ++dim) {
      if (dim < added || !x.layout().cut_dims().contains(dim - added)) replicating.push_back(dim);
    }
    const Shape replicas = pick(all.shape(), replicating);
    std::vector<int64_t>& loads = loads_[{all.hash(), MeshDimSet::of(replicating).bits()}];
    loads.resize(numel(replicas));
    const auto least = std::ranges::min_element(loads);
    *least += x.numel() * item_size(x.dtype());
    return position_along(all.shape(), replicating, all.coordinate()) == least - loads.begin();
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
    if (!x.mesh().is_member()) continue;
    const DeviceMesh all = with_other_slices(x.mesh());
    const bool is_written = choice.falls_to_caller(x, all);
    // Replicas are equal by construction, but nothing keeps slices so.
    if (x.local().numel() > 0 && (is_written || all.size() > x.mesh().size())) {
      snapshot.shards[name] = {x.local().to(Device::cpu).contiguous(), x.local_indices(),
                               is_written};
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
    const Entries checked(kName, state, Purpose::save);
    return {};
  }
  SaveJob::finish_running();
  std::optional<Entries> entries;
  on_every_rank(world, [&] { entries.emplace(kName, state, Purpose::save); });
  std::vector<std::string> lines = entries->describe();
  lines.push_back(text("the folder '{}'", dir));
  require_same(world, kName, lines);
  for (auto& named : entries->tensors) {
    DTensor& x = named.second.tensor;
    if (!x.layout().pending().empty()) x = x.detach().redistribute(x.mesh(), x.layout().reduced());
  }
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
