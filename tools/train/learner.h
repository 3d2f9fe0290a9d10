#pragma once

#include <optional>

#include "tessera/models/model_folder.h"
#include "tessera/models/training.h"

#include "tools/train/train_flags.h"

namespace tessera::tools {

/// The model that the flags ask for, with its weights and its trainer on a mesh.
struct Learner {
  /// `folder` is that of `--init`, if any.
  Learner(const TrainFlags& flags, const std::optional<models::ModelFolder>& folder,
          const DeviceMesh& mesh);

  /// The model's continuation of `tokens`, made safe for a terminal.
  std::string sample(std::vector<int64_t> tokens, int64_t count,
                     const models::JsonlOptions& text) const;

  const models::Decoder model;
  /// There is none for quantised weights.
  std::optional<models::Trainer> trainer;
};

}  // namespace tessera::tools
