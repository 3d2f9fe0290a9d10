#pragma once

#include <string>

#include "tessera/checkpoint/checkpoint.h"
#include "tessera/models/export.h"

#include "tools/train/train_flags.h"

namespace tessera::tools {

/// The checkpoints and the export of a run of tessera-train. All ranks make the same calls.
class RunOutputs {
 public:
  /// Refuses folders that cannot be written, so that they cost no work. It changes none.
  RunOutputs(World world, const TrainFlags& flags,
             const std::optional<models::ModelFolder>& source);

  /// Says what the run will replace, or that it will keep nothing.
  void announce() const;
  /// Starts a save. The first keeps another run's checkpoint in a subfolder.
  void save(const CheckpointState& state);
  void wait_for_save() { pending_.wait(); }
  /// Writes what the flags ask for, if anything. An export of the whole merges the adapters into
  /// the model.
  void export_model(const nn::Module& model) const;

 private:
  bool replaces_another_run() const;

  World world_;
  const TrainFlags& flags_;
  models::ModelFiles files_;
  PendingSave pending_;
  bool has_saved_ = false;
};

}  // namespace tessera::tools
