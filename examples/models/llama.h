#pragma once

#include "tessera/nn/layers.h"

#include "examples/models/language_model.h"

namespace tessera::examples {

struct LlamaConfig {
  int64_t vocabulary;
  int64_t layers;
  int64_t width;
  int64_t hidden;
  int64_t heads;
  int64_t kv_heads;
  int64_t depth = width / heads;
  double eps = 1e-5;
  double rope_theta = 10000;
  bool tied = false;
  bool attention_bias = false;
  bool mlp_bias = false;
  TrainingOptions training = {};
  /// The token whose row of the embedding gets no gradient from look-ups.
  std::optional<int64_t> padding_token = {};
};

/// The cosines and sines by which queries and keys are turned, for positions that are [length] or
/// [batch, length].
struct Rotation {
  Rotation(const LlamaConfig& config, const DTensor& positions);

  DTensor operator()(const DTensor& x) const;

  DTensor cosines;
  DTensor sines;
};

class LlamaBlock : public nn::Module {
 public:
  LlamaBlock(const LlamaConfig& config, int layer);

  DTensor operator()(const DTensor& input, const Rotation& rotate, KvCache* cache = nullptr,
                     const DTensor& documents = {}) const;

 private:
  DTensor attend(const DTensor& x, const Rotation& rotate, KvCache* cache,
                 const DTensor& documents) const;

  int layer_;
  int64_t depth_;
  nn::RMSNorm attention_norm_;
  nn::Linear q_, k_, v_, o_;
  nn::RMSNorm mlp_norm_;
  nn::Linear gate_, up_, down_;
  nn::Dropout dropout_;
};

/// Its parameters have the names that transformers gives them.
class Llama : public LanguageModel {
 public:
  explicit Llama(const LlamaConfig& config);

  using LanguageModel::features;
  DTensor features(const DTensor& tokens, KvCache* cache, const Packing& packing) const override;
  DTensor logits(const DTensor& features) const override { return head_(features); }

  const LlamaBlock& block(int layer) const { return blocks_[layer]; }

 private:
  LlamaConfig config_;
  nn::Embedding embedding_;
  nn::ModuleList<LlamaBlock> blocks_;
  nn::RMSNorm norm_;
  nn::Linear head_;
};

}  // namespace tessera::examples
