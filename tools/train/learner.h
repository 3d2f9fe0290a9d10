#pragma once

#include <optional>

#include "tessera/models/model_folder.h"
#include "tessera/models/training.h"
#include "tessera/search/plan.h"

#include "tools/train/train_flags.h"

namespace tessera::tools {

/// `folder` is that of `--init`, if any.
models::DecoderConfig config_for(const TrainFlags& flags,
                                 const std::optional<models::ModelFolder>& folder);
/// Adds the adapters, or quantises.
void adapt(const models::Decoder& model, const TrainFlags& flags);

/// The model that the flags ask for, with its weights and its trainer on a mesh.
struct Learner {
  Learner(const TrainFlags& flags, const std::optional<models::ModelFolder>& folder,
          const DeviceMesh& mesh, const std::optional<search::Plan>& plan = {});

  /// The model's continuation of `tokens`, made safe for a terminal.
  std::string sample(std::vector<int64_t> tokens, int64_t count,
                     const models::JsonlOptions& text) const;

  const models::Decoder model;
  /// There is none for quantised weights.
  std::optional<models::Trainer> trainer;
};

}  // namespace tessera::tools
