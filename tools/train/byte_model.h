#pragma once

#include "tessera/models/export.h"

namespace tessera::tools {

/// The config and the tokenizer of a Llama that was trained on bytes.
models::ModelFiles byte_model_files(const models::DecoderConfig& config);

}  // namespace tessera::tools
