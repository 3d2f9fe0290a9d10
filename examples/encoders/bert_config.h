#pragma once

#include "tessera/models/config_file.h"
#include "tessera/ops/norms.h"

namespace tessera::examples {

struct BertConfig {
  explicit BertConfig(const models::ConfigFile& file)
      : vocabulary(file.size("vocab_size")),
        context(file.size("max_position_embeddings")),
        token_types(file.size("type_vocab_size", 2)),
        layers(file.size("num_hidden_layers", {}, 1000)),
        width(file.size("hidden_size")),
        depth(width / file.size("num_attention_heads")),
        hidden(file.size("intermediate_size")),
        norm{.eps = file.positive("layer_norm_eps", 1e-12)} {
    if (depth * file.size("num_attention_heads") != width) {
      file.refuse("num_attention_heads", "it must divide hidden_size");
    }
    file.choice("hidden_act", {"gelu"});
    file.choice("position_embedding_type", {"absolute"});
    file.require_off("is_decoder", "false");
  }

  int64_t vocabulary, context, token_types, layers, width, depth, hidden;
  NormOptions norm;
};

}  // namespace tessera::examples
