#pragma once

#include <string>

#include "tessera/checkpoint/checkpoint.h"

#include "examples/common/export_folder.h"
#include "examples/common/train_flags.h"

namespace tessera::examples {

/// The checkpoints and the export of a run of tessera-train. All ranks make the same calls.
class RunOutputs {
 public:
  /// Refuses folders that cannot be written, so that they cost no work. It changes none.
  RunOutputs(World world, const TrainFlags& flags);

  /// Says what the run will replace, or that it will keep nothing.
  void announce() const;
  /// Starts a save. The first keeps another run's checkpoint in a subfolder.
  void save(const CheckpointState& state);
  void wait_for_save() { pending_.wait(); }
  void export_model(const nn::Module& model) const;

 private:
  bool replaces_another_run() const;

  World world_;
  const TrainFlags& flags_;
  ModelFiles files_;
  PendingSave pending_;
  bool has_saved_ = false;
};

}  // namespace tessera::examples
