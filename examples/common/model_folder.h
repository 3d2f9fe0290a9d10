#pragma once

#include <memory>
#include <string>
#include <vector>

#include "tessera/checkpoint/pretrained.h"
#include "tessera/nn/parallelize.h"

#include "examples/models/language_model.h"

namespace tessera::examples {

/// The model that a Hugging Face folder describes, as yet without its weights.
struct ModelFolder {
  /// Reads only the configs, so that bad input is refused before any weight is.
  static ModelFolder open(const std::string& path);

  /// Shards the model along `mesh` and reads each rank's part. Returns the bytes that this one
  /// read.
  int64_t load(const DeviceMesh& mesh) const;

  std::string path;
  std::unique_ptr<LanguageModel> model;
  nn::Plan plan;
  PretrainedOptions weights;
  int64_t vocabulary;
  /// The most tokens that the model can see.
  int64_t context;
  /// The tokens that end a text.
  std::vector<int64_t> end_tokens = {};
};

}  // namespace tessera::examples
