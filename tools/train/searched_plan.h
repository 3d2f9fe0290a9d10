#pragma once

#include <optional>

#include "tessera/models/model_folder.h"
#include "tessera/search/plan.h"

#include "tools/train/train_flags.h"

namespace tessera::tools {

/// The plan of `--plan`, or one that it searches for and keeps there. All ranks call it.
search::Plan searched_plan(const World& world, const TrainFlags& flags,
                           const std::optional<models::ModelFolder>& folder);

}  // namespace tessera::tools
