#pragma once

// BERT, and so all-MiniLM-L6-v2. Its parameters have the names that transformers gives them.

#include "tessera/base/error.h"

#include "examples/encoders/bert_config.h"
#include "examples/encoders/encoder.h"

namespace tessera::examples {

class BertLayer : public nn::Module {
 public:
  explicit BertLayer(const BertConfig& config) : config_(config) {
    add("attention.self.query", q_);
    add("attention.self.key", k_);
    add("attention.self.value", v_);
    add("attention.output.dense", o_);
    add("attention.output.LayerNorm", attention_norm_);
    add("intermediate.dense", up_);
    add("output.dense", down_);
    add("output.LayerNorm", mlp_norm_);
  }

  DTensor operator()(const DTensor& input, Attend attend, const AttentionOptions& options) const {
    const auto heads = [&](const nn::Linear& layer) {
      return split_heads(layer(input), config_.depth);
    };
    const DTensor x =
        attention_norm_(input + o_(merge_heads(attend(heads(q_), heads(k_), heads(v_), options))));
    return mlp_norm_(x + down_(gelu(up_(x))));
  }

 private:
  BertConfig config_;
  nn::Linear q_{config_.width, config_.width};
  nn::Linear k_{config_.width, config_.width};
  nn::Linear v_{config_.width, config_.width};
  nn::Linear o_{config_.width, config_.width};
  nn::LayerNorm attention_norm_{config_.width, config_.norm};
  nn::Linear up_{config_.width, config_.hidden};
  nn::Linear down_{config_.hidden, config_.width};
  nn::LayerNorm mlp_norm_{config_.width, config_.norm};
};

class Bert : public Encoder {
 public:
  explicit Bert(const ConfigFile& file) : config_(file) {
    for (int64_t i = 0; i < config_.layers; ++i) layers_.emplace_back(config_);
    add("embeddings.word_embeddings", words_);
    add("embeddings.position_embeddings", positions_);
    add("embeddings.token_type_embeddings", types_);
    add("embeddings.LayerNorm", norm_);
    add("encoder.layer", layers_);
  }

  DTensor operator()(const DTensor& tokens, const DTensor& is_token, Attend attend) const override {
    if (tokens.size(1) > config_.context) {
      throw Error("a row has " + std::to_string(tokens.size(1)) + " tokens, but the model has " +
                  std::to_string(config_.context) + " positions; shorten it");
    }
    DTensor x =
        norm_(words_(tokens) + types_(zeros_like(tokens)) + positions_(arange_like(tokens, 1)));
    for (const BertLayer& layer : layers_) x = layer(x, attend, {.key_mask = is_token});
    return x;
  }

  nn::Plan tensor_parallel_plan() const override {
    const Split heads = Split::units(config_.depth);
    return {{"embeddings.word_embeddings", nn::RowWise{}},
            {"encoder.layer.*.attention.self.query", nn::ColumnWise{heads}},
            {"encoder.layer.*.attention.self.key", nn::ColumnWise{heads}},
            {"encoder.layer.*.attention.self.value", nn::ColumnWise{heads}},
            {"encoder.layer.*.attention.output.dense", nn::RowWise{heads}},
            {"encoder.layer.*.intermediate.dense", nn::ColumnWise{}},
            {"encoder.layer.*.output.dense", nn::RowWise{}}};
  }

  std::vector<std::string> unused_weights() const override {
    return {"pooler.", "embeddings.position_ids"};
  }

 private:
  BertConfig config_;
  nn::Embedding words_{config_.vocabulary, config_.width};
  nn::Embedding positions_{config_.context, config_.width};
  nn::Embedding types_{config_.token_types, config_.width};
  nn::LayerNorm norm_{config_.width, config_.norm};
  nn::ModuleList<BertLayer> layers_;
};

}  // namespace tessera::examples
