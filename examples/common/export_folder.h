#pragma once

#include <string>

#include "examples/models/llama.h"

namespace tessera::examples {

/// Makes `folder`, and writes all but the weights of a Hugging Face folder into it: for a Llama of
/// `config` that has seen `context` tokens at a time, or for the model that came from `source`.
void write_model_files(const std::string& folder, const LlamaConfig& config, int64_t context);
void write_model_files(const std::string& folder, const std::string& source);

}  // namespace tessera::examples
