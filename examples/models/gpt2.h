#pragma once

#include "tessera/nn/layers.h"

#include "examples/models/language_model.h"

namespace tessera::examples {

struct Gpt2Config {
  int64_t vocabulary;
  int64_t context;
  int64_t layers;
  int64_t width;
  int64_t heads;
  int64_t hidden = 4 * width;
  double eps = 1e-5;
  bool approximate_gelu = true;
  bool tied = true;
  TrainingOptions training = {};
};

class Gpt2Block : public nn::Module {
 public:
  Gpt2Block(const Gpt2Config& config, int layer);

  DTensor operator()(const DTensor& input, KvCache* cache = nullptr,
                     const DTensor& documents = {}) const;

 private:
  DTensor attend(const DTensor& x, KvCache* cache, const DTensor& documents) const;

  int layer_;
  int64_t depth_;
  bool approximate_gelu_;
  nn::LayerNorm attention_norm_;
  nn::Linear qkv_, o_;
  nn::LayerNorm mlp_norm_;
  nn::Linear up_, down_;
  nn::Dropout dropout_;
};

/// Its parameters have the names that transformers gives them.
class Gpt2 : public LanguageModel {
 public:
  explicit Gpt2(const Gpt2Config& config);

  using LanguageModel::features;
  DTensor features(const DTensor& tokens, KvCache* cache, const Packing& packing) const override;
  DTensor logits(const DTensor& features) const override { return head_(features); }

  const Gpt2Block& block(int layer) const { return blocks_[layer]; }

 private:
  bool recompute_;
  nn::Embedding embedding_;
  nn::Embedding positions_;
  nn::ModuleList<Gpt2Block> blocks_;
  nn::LayerNorm norm_;
  nn::Linear head_;
};

}  // namespace tessera::examples
