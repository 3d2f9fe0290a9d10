#pragma once

#include <map>
#include <string>

#include "tessera/collectives/world.h"

#include "examples/models/llama.h"

namespace tessera::examples {

/// All but the weights of a Hugging Face folder: the bytes of each file, by its name.
using ModelFiles = std::map<std::string, std::string>;

/// For a Llama of `config` that has seen `context` bytes at a time.
ModelFiles model_files(const LlamaConfig& config, int64_t context);
/// For the model that came from the folder `source`.
ModelFiles model_files(const std::string& source);

/// Refuses a folder in which `export_folder` would replace something other than a file, or a file
/// that belongs to no model.
void check_export_names(const std::string& folder);

/// Replaces the model in `folder` by the first rank's `files` and the weights of `model`, all at
/// once. All ranks call it.
void export_folder(const World& world, const std::string& folder, const ModelFiles& files,
                   const nn::Module& model);

}  // namespace tessera::examples
