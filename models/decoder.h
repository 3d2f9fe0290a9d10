#pragma once

#include <memory>

#include "tessera/models/config.h"
#include "tessera/models/kv_cache.h"
#include "tessera/moe/mixture.h"
#include "tessera/nn/module.h"

namespace tessera::detail {
class DecoderBlock;
}

namespace tessera::models {

/// What may come with the tokens.
struct DecoderInputs {
  /// Each token's position, as [batch, length]. By default they count on from the cache's length.
  DTensor positions = {};
  /// As for `attention`: the ids of the documents in each row, and false for padding. With a cache,
  /// they cover its tokens too.
  DTensor documents = {};
  DTensor key_mask = {};
  /// The tokens follow those in it, and are added to it.
  KvCache* cache = nullptr;
  /// For the layers with experts.
  moe::MixtureInputs routing = {};
  /// The result then has a length of 1, and the last block skips work on the other tokens.
  bool last_token_only = false;
};

/// A language model of any of the `model_types()`. Its parameters have the names that transformers
/// stores them under.
class Decoder : public nn::Module {
 public:
  explicit Decoder(DecoderConfig config);
  ~Decoder() override;

  /// From tokens, [batch, length], to logits, [batch, length, vocabulary].
  DTensor operator()(const DTensor& tokens, const DecoderInputs& inputs = {}) const {
    return logits(features(tokens, inputs));
  }
  /// Its two halves. The features are [batch, length, width].
  DTensor features(const DTensor& tokens, const DecoderInputs& inputs = {}) const;
  DTensor logits(const DTensor& features) const;

  const DecoderConfig& config() const { return config_; }
  /// Where its parameters lie, once they are placed. With stages it is the whole mesh, and the
  /// logits lie on the last stage.
  const DeviceMesh& mesh() const;

  /// The library's own.
  const detail::DecoderBlock& block(int layer) const;

 private:
  struct Parts;

  DecoderConfig config_;
  std::unique_ptr<const Parts> parts_;
};

}  // namespace tessera::models
