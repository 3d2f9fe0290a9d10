#pragma once

#include <map>
#include <string>

#include "tessera/models/model_folder.h"

namespace tessera::models {

/// All but the weights of a Hugging Face folder: the bytes of each file, by its name.
using ModelFiles = std::map<std::string, std::string>;

/// Those of `source`: its config, generation config, tokenizer files and chat templates.
ModelFiles model_files(const ModelFolder& source);

/// Refuses a folder in which `export_model` would replace something other than a file, or a file
/// that belongs to no model. Call it before training, so that a mistake costs no work.
void check_export_folder(const std::string& folder);

/// Replaces the model in `folder`, all at once, by the first rank's `files` and the weights of
/// `model`. All ranks call it.
void export_model(const World& world, const std::string& folder, const nn::Module& model,
                  const ModelFiles& files);

/// Refuses a folder that holds a model, since transformers would apply an adapter there to it.
void check_adapter_folder(const std::string& folder);

/// Writes the adapters that `nn::add_lora` gave `model` as a folder that PEFT loads, whose config
/// names `base_model`. All ranks call it.
void export_adapter(const World& world, const std::string& folder, const nn::Module& model,
                    const std::string& base_model);

}  // namespace tessera::models
