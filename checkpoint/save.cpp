#include <optional>

#include "tessera/base/detail/format.h"
#include "tessera/checkpoint/detail/agreement.h"
#include "tessera/checkpoint/detail/entries.h"
#include "tessera/checkpoint/detail/foreseen_size.h"
#include "tessera/checkpoint/detail/replicas.h"
#include "tessera/checkpoint/detail/save_job.h"

namespace tessera {
namespace {

using namespace detail;

constexpr std::string_view kSaveName = "save_checkpoint";

Entries entries_to_save(const CheckpointState& state, const SaveCheckpointOptions& options) {
  if (options.keep && *options.keep < 1) {
    fail("{}: keep is {}; a folder keeps 1 checkpoint or more", kSaveName, *options.keep);
  }
  return {kSaveName, state, Purpose::save};
}

}  // namespace

void PendingSave::wait() {
  if (const std::shared_ptr<SaveJob> job = std::move(job_)) job->wait();
}

PendingSave save_checkpoint_async(const World& world, const std::string& dir,
                                  const CheckpointState& state,
                                  const SaveCheckpointOptions& options) {
  if (world.is_dry_run()) {
    // It has no values, and must leave the real job's checkpoint alone.
    const Entries entries = entries_to_save(state, options);
    entries.warn_of_abandoned(world);
    RankContext::current().state<ForeseenCheckpoint>() = foresee_checkpoint(entries, world.size());
    return {};
  }
  SaveJob::finish_running();
  std::optional<Entries> entries;
  on_every_rank(world, [&] { entries = entries_to_save(state, options); });
  std::vector<std::string> lines = entries->describe();
  lines.push_back(text("the folder '{}'", dir));
  if (options.keep) lines.push_back(text("keep = {}", *options.keep));
  require_same(world, kSaveName, lines);
  entries->warn_of_abandoned(world);
  reduce_and_compare(world, *entries);
  PendingSave pending;
  pending.job_ = SaveJob::start(world, dir, take_snapshot(world, *entries), options.keep);
  return pending;
}

PendingSave save_checkpoint_async(const World& world, const std::string& dir,
                                  const CheckpointState& state) {
  return save_checkpoint_async(world, dir, state, {});
}

void save_checkpoint(const World& world, const std::string& dir, const CheckpointState& state,
                     const SaveCheckpointOptions& options) {
  save_checkpoint_async(world, dir, state, options).wait();
}

void save_checkpoint(const World& world, const std::string& dir, const CheckpointState& state) {
  save_checkpoint(world, dir, state, {});
}

}  // namespace tessera
