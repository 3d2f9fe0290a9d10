#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tessera/models/decoder.h"
#include "tessera/models/text/jsonl_batches.h"

namespace tessera::models {

struct LoadWeightsOptions {
  /// What the weights are converted to. With none, a half type stays if all are of it, which suits
  /// generation.
  std::optional<DType> dtype = DType::float32;
};

/// A Hugging Face folder: config.json, safetensors files, and perhaps a tokenizer.
struct ModelFolder {
  /// Reads only the configs, so that bad input is refused before any weight is read.
  explicit ModelFolder(std::string folder);

  /// Reads each rank's part of the weights into a model that `shard` has placed. Returns the bytes
  /// that this rank read.
  int64_t load_weights(const Decoder& model, const LoadWeightsOptions& options = {}) const;
  Tokenizer load_tokenizer() const;
  /// For `JsonlBatches`: its tokenizer, end token and vocabulary, with these sizes.
  JsonlOptions data_options(int64_t batch, int64_t length) const;
  /// Whether the model expects its prompts in the form of a chat.
  bool has_chat_template() const;

  std::string path;
  DecoderConfig config;
  /// The tokens that end a text.
  std::vector<int64_t> end_tokens;
  /// From generation_config.json: the penalty, and the keys that would change even the likeliest
  /// tokens and that `Generator` does not apply.
  double repetition_penalty = 1;
  std::vector<std::string> unapplied_settings;
};

}  // namespace tessera::models
