#pragma once

// How the models are sharded. Cutting by whole heads keeps attention local on any number of ranks,
// so a block needs two all-reduces forward and two backward.

#include "tessera/nn/parallelize.h"

#include "examples/models/gpt2.h"
#include "examples/models/llama.h"

namespace tessera::examples {

inline nn::Plan tensor_parallel_plan(const LlamaConfig& config) {
  const Split key_heads = Split::units(config.depth);
  const Split groups = Split::units(config.depth * config.heads / config.kv_heads);
  return {
      {"model.embed_tokens", nn::RowWise{}},
      {"model.layers.*.self_attn.q_proj", nn::ColumnWise{groups}},
      {"model.layers.*.self_attn.k_proj", nn::ColumnWise{key_heads}},
      {"model.layers.*.self_attn.v_proj", nn::ColumnWise{key_heads}},
      {"model.layers.*.self_attn.o_proj", nn::RowWise{groups}},
      {"model.layers.*.mlp.gate_proj", nn::ColumnWise{}},
      {"model.layers.*.mlp.up_proj", nn::ColumnWise{}},
      {"model.layers.*.mlp.down_proj", nn::RowWise{}},
      {"lm_head", nn::ColumnWise{}},
  };
}

inline nn::Plan tensor_parallel_plan(const Gpt2Config& config) {
  const int64_t width = config.width;
  const int64_t depth = width / config.heads;
  return {
      {"transformer.wte", nn::RowWise{}},
      {"transformer.h.*.attn.c_attn",
       nn::ColumnWise{Split::segments({width, width, width}, {depth})}},
      {"transformer.h.*.attn.c_proj", nn::RowWise{Split::units(depth)}},
      {"transformer.h.*.mlp.c_fc", nn::ColumnWise{}},
      {"transformer.h.*.mlp.c_proj", nn::RowWise{}},
      {"lm_head", nn::ColumnWise{}},
  };
}

/// On top of the tensor-parallel plan: between the projections each rank has a part of the
/// sequence, so a block makes two all-gathers and two reduce-scatters forward in place of its
/// all-reduces.
inline nn::Plan sequence_parallel_plan(const LlamaConfig& /*config*/) {
  return {
      {"model.embed_tokens", nn::Output{Shard(1)}},
      {"model.layers.*.input_layernorm", nn::SequenceParallel{}},
      {"model.layers.*.self_attn.o_proj", nn::Output{Shard(1)}},
      {"model.layers.*.post_attention_layernorm", nn::SequenceParallel{}},
      {"model.layers.*.mlp.down_proj", nn::Output{Shard(1)}},
      {"model.norm", nn::SequenceParallel{}},
  };
}

inline nn::Plan sequence_parallel_plan(const Gpt2Config& /*config*/) {
  return {
      {"transformer.wte", nn::Output{Shard(1)}},
      {"transformer.h.*.ln_1", nn::SequenceParallel{}},
      {"transformer.h.*.attn.c_proj", nn::Output{Shard(1)}},
      {"transformer.h.*.ln_2", nn::SequenceParallel{}},
      {"transformer.h.*.mlp.c_proj", nn::Output{Shard(1)}},
      {"transformer.ln_f", nn::SequenceParallel{}},
  };
}

}  // namespace tessera::examples
