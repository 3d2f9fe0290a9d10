#include <algorithm>
#include <filesystem>
#include <optional>

#include "tessera/base/detail/format.h"
#include "tessera/checkpoint/detail/agreement.h"
#include "tessera/checkpoint/detail/entries.h"
#include "tessera/checkpoint/detail/fit.h"
#include "tessera/checkpoint/detail/name_matcher.h"
#include "tessera/checkpoint/detail/older_checkpoints.h"
#include "tessera/checkpoint/detail/pieces.h"
#include "tessera/checkpoint/detail/save_job.h"
#include "tessera/dtensor/detail/tensor_state.h"
#include "tessera/dtensor/grad_mode.h"
#include "tessera/ops/in_place.h"

namespace tessera {
namespace {

using namespace detail;

constexpr std::string_view kLoadName = "load_checkpoint";

/// Runs `read`, whose failure may mean that the checkpoint in `dir` is damaged.
void naming_older(const std::string& dir, int64_t save, const std::function<void()>& read) {
  try {
    read();
  } catch (const UnknownVersion&) {
    throw;
  } catch (const Error& error) {
    throw Error(error.what() + advice_on_damage(dir, save));
  }
}

Index open_checkpoint(const std::string& dir) {
  const std::string path = is_older_checkpoint(dir) ? older_index_path(dir) : index_path(dir);
  Index index;
  naming_older(dir, INT64_MAX, [&] {
    if (std::error_code error; !std::filesystem::exists(path, error) && !error) {
      fail("{}: there is no checkpoint here: {} is missing", dir, path);
    }
    index = read_index(path);
  });
  return index;
}

GeneratorState generator_for(const World& world, const Index& index) {
  const std::vector<GeneratorState>& saved = index.generators;
  if (std::ssize(saved) == world.size()) return saved[world.rank()];
  if (std::ranges::count(saved, saved[0].seed, &GeneratorState::seed) != std::ssize(saved)) {
    fail("{}: the {} ranks that saved it had different seeds; load it on as many, not on {}",
         index.path, saved.size(), world.size());
  }
  // The next draw on a mesh of all ranks would have gone on from the highest count too.
  return std::ranges::max(saved, {}, &GeneratorState::draws);
}

WantedElements own_indices(const Entries& entries) {
  WantedElements indices;
  for (const auto& [name, entry] : entries.tensors) {
    if (entry.mesh().is_member()) indices[name] = entry.layout().indices(entry.mesh().coordinate());
  }
  return indices;
}

std::map<std::string, DTensor> stage(const Entries& entries, const Index& index,
                                     const std::map<std::string, Tensor>& shards) {
  std::map<std::string, DTensor> staged;
  for (const auto& [name, entry] : entries.tensors) {
    const DeviceMesh& mesh = entry.mesh();
    const Layout layout = entry.layout().reduced();
    const Tensor shard =
        mesh.is_member() && !mesh.world().is_dry_run()
            ? shards.at(name).to(mesh.device())
            : Tensor::empty(shard_shape(mesh, layout), index.tensors.at(name).dtype, Device::meta);
    staged[name] = wrap(shard, mesh, layout);
    // A pending tensor stays so, which takes no communication.
    if (layout != entry.layout()) staged[name] = staged[name].redistribute(mesh, entry.layout());
  }
  return staged;
}

/// A load that has been checked against the index.
struct Load {
  Load(const World& world, const std::string& dir, Entries wanted, const PartialLoadOptions& part)
      : entries(std::move(wanted)), index(open_checkpoint(dir)) {
    Fit fit = fit_to_index(part, entries, index);
    omitted = std::move(fit.omitted);
    shared_targets = std::move(fit.shared_targets);
    if (!omitted.by_option) generator = generator_for(world, index);
  }

  /// One tensor has one layout, so equal values give equal tallies.
  void check_shared_targets(const std::vector<ReadTally>& tallies) const {
    std::map<std::string_view, uint64_t> sums;
    auto tally = tallies.begin();
    for (const auto& entry : index.tensors) sums[entry.first] = tally++->checksum.wrapped();
    for (const SharedTarget& shared : shared_targets) {
      if (sums.at(shared.first) != sums.at(shared.second)) throw Error(shared.refusal);
    }
  }

  SkippedNames commit(const std::map<std::string, DTensor>& staged) {
    const NoGrad unrecorded;
    for (auto& [name, entry] : entries.tensors) {
      if (entry.variable != nullptr) {
        *entry.variable = staged.at(name);
        if (entry.stays_trainable) entry.variable->requires_grad();
      } else if (entry.tensor.defined()) {
        assign(entry.tensor, staged.at(name));
        entry.tensor.zero_grad();
      } else {
        entry.parameter.set_value(staged.at(name));
      }
    }
    for (const auto& [name, entry] : entries.values) {
      IndexedValue& stored = index.values.at(name);
      std::visit([&]<class T>(T* value) { *value = std::get<T>(std::move(stored)); }, entry);
    }
    // The optimizer that was saved did not have these, so they start anew.
    for (DTensor& moment : omitted.frozen_moments) fill_(moment, 0);
    for (int64_t* steps : omitted.frozen_steps) *steps = 0;
    for (const nn::Parameter& parameter : omitted.parameters) initialize_skipped(parameter, {});
    if (generator) RankContext::current().generator = *generator;
    return omitted.names;
  }

  Entries entries;
  Index index;
  Omissions omitted;
  std::vector<SharedTarget> shared_targets;
  std::optional<GeneratorState> generator;
};

}  // namespace

SkippedNames load_checkpoint(const World& world, const std::string& dir,
                             const CheckpointState& state, const PartialLoadOptions& part) {
  if (world.is_dry_run()) {
    // It reads only the index, which has the shapes, the numbers and the strings.
    Load load(world, dir, Entries(kLoadName, state, Purpose::load), part);
    return load.commit(stage(load.entries, load.index, {}));
  }
  SaveJob::finish_running();
  std::optional<Entries> entries;
  on_every_rank(world, [&] { entries.emplace(kLoadName, state, Purpose::load); });
  std::optional<Load> checked;
  on_every_rank(world, [&] { checked.emplace(world, dir, std::move(*entries), part); });
  Load& load = *checked;
  std::vector<std::string> lines = {
      text("an index with the checksum {:016x}", load.index.checksum)};
  for (const auto* names : {&load.omitted.names.unused, &load.omitted.names.missing}) {
    for (const std::string& name : *names) lines.push_back(text("'{}' to skip", name));
  }
  require_same(world, kLoadName, lines);

  WantedElements wanted;
  ReadShards read;
  std::map<std::string, DTensor> staged;
  on_every_rank(world, [&] {
    wanted = own_indices(load.entries);
    naming_older(dir, load.index.save, [&] { read = read_shards(load.index, wanted); });
    staged = stage(load.entries, load.index, read.shards);
  });
  reduce_rows(world, read.tallies);
  check_read_whole(load.index, read.tallies);
  if (const std::string name = first_corrupt_tensor(load.index, read.tallies); !name.empty()) {
    on_every_rank(world, [&] {
      naming_older(dir, load.index.save, [&] { check_pieces(load.index, wanted, name); });
    });
    fail("{}: the tensor '{}' was corrupt when it was read, but no longer is; load it again", dir,
         name);
  }
  on_every_rank(world, [&] { load.check_shared_targets(read.tallies); });
  load.entries.warn_of_abandoned(world);
  return load.commit(staged);
}

void load_checkpoint(const World& world, const std::string& dir, const CheckpointState& state) {
  load_checkpoint(world, dir, state, {});
}

std::vector<std::string> kept_checkpoints(const std::string& dir) {
  if (is_older_checkpoint(dir)) return {dir};
  const std::vector<int64_t> older = older_saves(dir);
  std::error_code error;
  if (older.empty() && !std::filesystem::exists(index_path(dir), error) && !error) return {};
  int64_t newest = 0;
  // A damaged one is still listed, and loading it says what is wrong.
  failure_of([&] { newest = read_index(index_path(dir)).save; });
  std::vector<std::string> paths = {dir};
  for (const int64_t save : older) {
    if (save != newest) paths.push_back(path_in(dir, data_folder(save)));
  }
  return paths;
}

std::string read_checkpoint_text(const std::string& dir, const std::string& name) {
  const Index index = open_checkpoint(dir);
  const auto found = index.values.find(name);
  if (found == index.values.end() || !std::holds_alternative<std::string>(found->second)) {
    fail("{}: there is no string '{}'", index.path, name);
  }
  return std::get<std::string>(found->second);
}

}  // namespace tessera
