#pragma once

#include "tessera/models/config.h"
#include "tessera/models/config_file.h"

namespace tessera::detail {

/// Fills in what the model types with experts add to a `config` that has its sizes.
void read_experts(const models::ConfigFile& file, models::DecoderConfig& config);

}  // namespace tessera::detail
