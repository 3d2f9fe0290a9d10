#pragma once

#include "examples/encoders/encoder.h"
#include "examples/encoders/t5_config.h"

namespace tessera::examples {

class T5Block : public nn::Module {
 public:
  explicit T5Block(const T5Config& config) : config_(config) {
    add("layer.0.layer_norm", attention_norm_);
    add("layer.0.SelfAttention.q", q_);
    add("layer.0.SelfAttention.k", k_);
    add("layer.0.SelfAttention.v", v_);
    add("layer.0.SelfAttention.o", o_);
    add("layer.1.layer_norm", mlp_norm_);
    add("layer.1.DenseReluDense.wi", up_);
    add("layer.1.DenseReluDense.wo", down_);
  }

  DTensor operator()(const DTensor& input, Attend attend, const AttentionOptions& options) const {
    const DTensor normed = attention_norm_(input);
    const auto heads = [&](const nn::Linear& layer) {
      return split_heads(layer(normed), config_.depth);
    };
    const DTensor x = input + o_(merge_heads(attend(heads(q_), heads(k_), heads(v_), options)));
    return x + down_(relu(up_(mlp_norm_(x))));
  }

 private:
  T5Config config_;
  nn::RMSNorm attention_norm_{config_.width, config_.norm};
  nn::Linear q_{config_.width, config_.heads* config_.depth, {.bias = false}};
  nn::Linear k_{config_.width, config_.heads* config_.depth, {.bias = false}};
  nn::Linear v_{config_.width, config_.heads* config_.depth, {.bias = false}};
  nn::Linear o_{config_.heads * config_.depth, config_.width, {.bias = false}};
  nn::RMSNorm mlp_norm_{config_.width, config_.norm};
  nn::Linear up_{config_.width, config_.hidden, {.bias = false}};
  nn::Linear down_{config_.hidden, config_.width, {.bias = false}};
};

}  // namespace tessera::examples
