#include "examples/models/gpt2.h"

#include "tessera/autograd/recompute.h"
#include "tessera/context_parallel/attention.h"
#include "tessera/ops/ops.h"

#include "examples/models/heads.h"

namespace tessera::examples {

Gpt2Block::Gpt2Block(const Gpt2Config& config, int layer)
    : layer_(layer),
      depth_(config.width / config.heads),
      approximate_gelu_(config.approximate_gelu),
      attention_norm_(config.width, {.eps = config.eps}),
      qkv_(config.width, 3 * config.width, {.transposed = true}),
      o_(config.width, config.width, {.transposed = true}),
      mlp_norm_(config.width, {.eps = config.eps}),
      up_(config.width, config.hidden, {.transposed = true}),
      down_(config.hidden, config.width, {.transposed = true}),
      dropout_(config.training.dropout) {
  add("ln_1", attention_norm_);
  add("attn.c_attn", qkv_);
  add("attn.c_proj", o_);
  add("ln_2", mlp_norm_);
  add("mlp.c_fc", up_);
  add("mlp.c_proj", down_);
  add("dropout", dropout_);
}

DTensor Gpt2Block::attend(const DTensor& x, KvCache* cache, const DTensor& documents) const {
  const std::vector<DTensor> qkv = chunk(qkv_(x), 3, -1);
  const DTensor q = split_heads(qkv[0], depth_);
  DTensor k = split_heads(qkv[1], depth_);
  DTensor v = split_heads(qkv[2], depth_);
  if (cache) std::tie(k, v) = cache->extend(layer_, k, v);
  return o_(merge_heads(attention(
      q, k, v, {.causal = true, .documents = documents, .dropout = dropout_.probability()})));
}

DTensor Gpt2Block::operator()(const DTensor& input, KvCache* cache,
                              const DTensor& documents) const {
  const nn::ModuleScope scope(*this);
  const DTensor x = input + dropout_(attend(attention_norm_(input), cache, documents));
  return x + dropout_(down_(gelu(up_(mlp_norm_(x)), {.approximate = approximate_gelu_})));
}

Gpt2::Gpt2(const Gpt2Config& config)
    : recompute_(config.training.recompute),
      embedding_(config.vocabulary, config.width),
      positions_(config.context, config.width),
      norm_(config.width, {.eps = config.eps}),
      head_(config.width, config.vocabulary,
            {.bias = false, .tied_weight = config.tied ? embedding_.weight : nn::Parameter()}) {
  for (int layer = 0; layer < config.layers; ++layer) blocks_.emplace_back(config, layer);
  add("transformer.wte", embedding_);
  add("transformer.wpe", positions_);
  add("transformer.h", blocks_);
  add("transformer.ln_f", norm_);
  add("lm_head", head_);
}

DTensor Gpt2::features(const DTensor& tokens, KvCache* cache, const Packing& packing) const {
  DTensor x = embed(embedding_, tokens);
  x = x + positions_(positions_of(tokens, cache, packing));
  for (int layer = 0; layer < blocks_.size(); ++layer) {
    const auto block = [this, layer, cache, packing](const std::vector<DTensor>& in) {
      return blocks_[layer](in[0], cache, packing.documents);
    };
    x = recompute_ && !cache ? recompute(block, {x}) : block({x});
  }
  if (cache) cache->length += tokens.size(1);
  return norm_(x);
}

}  // namespace tessera::examples
