#pragma once

// All ranks of the world call these together, with the same names and a folder that all can reach.
// A failure on any rank is thrown on all, with the same message.

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tessera/checkpoint/partial_load.h"
#include "tessera/nn/module.h"
#include "tessera/nn/optimizer.h"

namespace tessera {
namespace detail {
struct Entries;
class SaveJob;
}  // namespace detail

/// A list of references, which a save reads and a load writes in place. Numbers, strings,
/// optimizers and followed variables must outlive it. The state of the random generator is always
/// included.
class CheckpointState {
 public:
  /// This very tensor, whatever is assigned to the variable later. A save or a load warns, once, if
  /// the program no longer holds it.
  void add(const std::string& name, const DTensor& tensor);
  /// A temporary, which is saved without that warning.
  void add(const std::string& name, const DTensor&& tensor);
  /// Whichever tensor `variable` names at each save or load, as after `ema = lerp(ema, w, 0.1)`.
  void follow(const std::string& name, DTensor& variable);
  /// A value that is the same on all ranks.
  void add(const std::string& name, int64_t& value);
  void add(const std::string& name, std::string& value);
  /// Parameters and buffers, a tied one once. For a load they need to be placed, but no value.
  void add(const std::string& name, const nn::Module& module);
  /// Moments and step counts, under the names that `module` gives the parameters. For a load, a
  /// frozen parameter may be in the optimizer, in the checkpoint, or in both.
  void add(const std::string& name, nn::Optimizer& optimizer, const nn::Module& module);

 private:
  friend struct detail::Entries;

  void hold(const std::string& name, const DTensor& tensor, bool is_temporary);

  std::vector<std::function<void(detail::Entries&)>> parts_;
};

struct SaveCheckpointOptions {
  /// How many checkpoints the folder keeps, with the new one. By default as many as its last save
  /// asked for, and at first one.
  std::optional<int> keep = {};
};

/// A save that goes on in the background. Dropping or replacing one lets this rank's part finish,
/// but only `wait` can throw a failure; without it, that is printed.
class [[nodiscard]] PendingSave {
 public:
  /// No save.
  PendingSave() = default;
  PendingSave(PendingSave&&) noexcept = default;
  PendingSave& operator=(PendingSave&&) noexcept = default;

  /// Returns once the checkpoint is on the disk, and at once if there is no save to wait for.
  void wait();

 private:
  friend PendingSave save_checkpoint_async(const World& world, const std::string& dir,
                                           const CheckpointState& state,
                                           const SaveCheckpointOptions& options);

  std::shared_ptr<detail::SaveJob> job_;
};

/// Replaces the checkpoint in `dir`, which is made if need be. Whatever happens, the folder holds
/// either the whole previous checkpoint or the whole new one. Replicas that differ are an error.
void save_checkpoint(const World& world, const std::string& dir, const CheckpointState& state);
void save_checkpoint(const World& world, const std::string& dir, const CheckpointState& state,
                     const SaveCheckpointOptions& options);
/// The same from a snapshot, so that the state may change at once. An earlier save ends first.
PendingSave save_checkpoint_async(const World& world, const std::string& dir,
                                  const CheckpointState& state);
PendingSave save_checkpoint_async(const World& world, const std::string& dir,
                                  const CheckpointState& state,
                                  const SaveCheckpointOptions& options);

/// The paths from which the checkpoints in `dir` load, whole or damaged: `dir` itself for the
/// newest, and then the older ones. Empty if nothing has been saved there. Local.
std::vector<std::string> kept_checkpoints(const std::string& dir);

/// Loads onto any mesh and layout; each rank reads only its own shards. Names, shapes, dtypes and
/// checksums are all checked before anything changes.
void load_checkpoint(const World& world, const std::string& dir, const CheckpointState& state);
/// The same for a part, such as the model alone. If the options skip anything, the random generator
/// stays as it is.
SkippedNames load_checkpoint(const World& world, const std::string& dir,
                             const CheckpointState& state, const PartialLoadOptions& part);

/// One saved string, such as the config from which to build the model. Local.
std::string read_checkpoint_text(const std::string& dir, const std::string& name);

/// Writes one ordinary safetensors file, with a tied weight under its first name. The first rank
/// gathers and writes one tensor at a time. Replicas that differ are an error.
void export_safetensors(const World& world, const std::string& path, const nn::Module& module);

}  // namespace tessera
