#pragma once

#include "tessera/models/config.h"
#include "tessera/models/config_file.h"

namespace tessera::detail {

/// Sets the rotary positions of `config`, whose other fields have been read from `file`.
void read_rope(const models::ConfigFile& file, models::DecoderConfig& config);

}  // namespace tessera::detail
