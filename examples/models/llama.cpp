#include "examples/models/llama.h"

#include "tessera/autograd/recompute.h"
#include "tessera/context_parallel/attention.h"
#include "tessera/ops/ops.h"

#include "examples/models/heads.h"

namespace tessera::examples {
namespace {

constexpr double kInitialDeviation = 0.02;

nn::LinearOptions projection(bool bias, const nn::Parameter& tied = {}) {
  return {.bias = bias, .initializer = nn::normal(kInitialDeviation), .tied_weight = tied};
}

}  // namespace

Rotation::Rotation(const LlamaConfig& config, const DTensor& positions) {
  const DTensor exponents = arange(0, config.depth, 2, positions.mesh()) / config.depth;
  const DTensor for_all_heads = positions.ndim() == 2 ? unsqueeze(positions, 1) : positions;
  const DTensor angles =
      unsqueeze(for_all_heads, -1) * reciprocal(pow(config.rope_theta, exponents));
  cosines = cos(angles);
  sines = sin(angles);
}

DTensor Rotation::operator()(const DTensor& x) const { return rotary_embedding(x, cosines, sines); }

LlamaBlock::LlamaBlock(const LlamaConfig& config, int layer)
    : layer_(layer),
      depth_(config.depth),
      attention_norm_(config.width, {.eps = config.eps}),
      q_(config.width, config.heads * depth_, projection(config.attention_bias)),
      k_(config.width, config.kv_heads * depth_, projection(config.attention_bias)),
      v_(config.width, config.kv_heads * depth_, projection(config.attention_bias)),
      o_(config.heads * depth_, config.width, projection(config.attention_bias)),
      mlp_norm_(config.width, {.eps = config.eps}),
      gate_(config.width, config.hidden, projection(config.mlp_bias)),
      up_(config.width, config.hidden, projection(config.mlp_bias)),
      down_(config.hidden, config.width, projection(config.mlp_bias)),
      dropout_(config.training.dropout) {
  add("input_layernorm", attention_norm_);
  add("self_attn.q_proj", q_);
  add("self_attn.k_proj", k_);
  add("self_attn.v_proj", v_);
  add("self_attn.o_proj", o_);
  add("post_attention_layernorm", mlp_norm_);
  add("mlp.gate_proj", gate_);
  add("mlp.up_proj", up_);
  add("mlp.down_proj", down_);
  add("dropout", dropout_);
}

DTensor LlamaBlock::attend(const DTensor& x, const Rotation& rotate, KvCache* cache,
                           const DTensor& documents) const {
  const DTensor q = rotate(split_heads(q_(x), depth_));
  DTensor k = rotate(split_heads(k_(x), depth_));
  DTensor v = split_heads(v_(x), depth_);
  if (cache) std::tie(k, v) = cache->extend(layer_, k, v);
  return o_(merge_heads(attention(
      q, k, v, {.causal = true, .documents = documents, .dropout = dropout_.probability()})));
}

DTensor LlamaBlock::operator()(const DTensor& input, const Rotation& rotate, KvCache* cache,
                               const DTensor& documents) const {
  const nn::ModuleScope scope(*this);
  const DTensor x = input + dropout_(attend(attention_norm_(input), rotate, cache, documents));
  const DTensor h = mlp_norm_(x);
  const DTensor gate = gate_(h);
  return x + dropout_(down_(swiglu(gate, up_(h))));
}

Llama::Llama(const LlamaConfig& config)
    : config_(config),
      embedding_(
          config.vocabulary, config.width,
          {.initializer = nn::normal(kInitialDeviation), .padding_idx = config.padding_token}),
      norm_(config.width, {.eps = config.eps}),
      head_(config.width, config.vocabulary,
            projection(false, config.tied ? embedding_.weight : nn::Parameter())) {
  for (int layer = 0; layer < config.layers; ++layer) blocks_.emplace_back(config, layer);
  add("model.embed_tokens", embedding_);
  add("model.layers", blocks_);
  add("model.norm", norm_);
  add("lm_head", head_);
}

DTensor Llama::features(const DTensor& tokens, KvCache* cache, const Packing& packing) const {
  const Rotation rotate(config_, positions_of(tokens, cache, packing));
  DTensor x = embed(embedding_, tokens);
  for (int layer = 0; layer < blocks_.size(); ++layer) {
    const auto block = [this, layer, rotate, cache, packing](const std::vector<DTensor>& in) {
      return blocks_[layer](in[0], rotate, cache, packing.documents);
    };
    x = config_.training.recompute && !cache ? recompute(block, {x}) : block({x});
  }
  if (cache) cache->length += tokens.size(1);
  return norm_(x);
}

}  // namespace tessera::examples
