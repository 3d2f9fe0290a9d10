#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tessera/models/config.h"

namespace tessera::detail {

/// The names that transformers gives the parts of a block. A part without a name is absent.
struct BlockNames {
  std::string_view attention_norm = "input_layernorm";
  /// There are either the first three or the fused one, as for the gate and the up projection.
  std::string_view q = "self_attn.q_proj";
  std::string_view k = "self_attn.k_proj";
  std::string_view v = "self_attn.v_proj";
  std::string_view qkv = {};
  std::string_view q_norm = {};
  std::string_view k_norm = {};
  std::string_view o = "self_attn.o_proj";
  std::string_view attention_output_norm = {};
  std::string_view mlp_norm = "post_attention_layernorm";
  std::string_view gate = "mlp.gate_proj";
  std::string_view up = "mlp.up_proj";
  std::string_view gate_up = {};
  std::string_view down = "mlp.down_proj";
  std::string_view mlp_output_norm = {};
  /// It takes the place of the projections from `gate` to `down`.
  std::string_view mixture = {};
};

/// The names of a mixture's weights.
struct ExpertNames {
  std::string_view router = "gate.weight";
  std::string_view gate_up = "experts.gate_up_proj";
  std::string_view down = "experts.down_proj";
};

/// The other way in which transformers stores a mixture. If there is an `up`, each expert has three
/// tensors of its own, in whose names "{}" stands for its number, and `gate_up` is only the gate.
struct OtherExpertNames {
  std::string_view mixture = "mlp";
  ExpertNames weights = {.gate_up = "experts.{}.gate_proj.weight",
                         .down = "experts.{}.down_proj.weight"};
  std::string_view up = "experts.{}.up_proj.weight";
};

/// What the models of one `model_type` have in common. The defaults are a Llama's.
struct Family {
  enum class Norm : uint8_t {
    rms,
    /// The weight is stored less one.
    rms_from_one,
    layer,
  };

  std::string_view model_type;
  /// The start of its classes' names in transformers.
  std::string_view class_name;
  /// The JSON object of transformers' defaults, for the keys that a config leaves out.
  std::string_view defaults;

  /// A model that was saved without its head lacks this start of its names.
  std::string_view prefix = "model.";
  std::string_view embedding = "model.embed_tokens";
  /// Without this table, positions are rotary.
  std::string_view positions = {};
  std::string_view blocks = "model.layers";
  std::string_view final_norm = "model.norm";
  std::string_view head = "lm_head";
  BlockNames block = {};
  ExpertNames experts = {};
  OtherExpertNames other_experts = {};

  Norm norm = Norm::rms;
  /// Projections keep their weights as [in, out].
  bool transposed = false;
  /// The fused projection has each head's query, key and value together, and not three segments.
  bool qkv_by_head = false;
  /// Whether `attention_bias` covers the output projection too.
  bool output_takes_bias = true;
  /// Embeddings are multiplied by sqrt(width).
  bool scales_embeddings = false;

  /// The pattern of a part of every block.
  std::string in_blocks(std::string_view part) const;
  /// Patterns of what older files store beside the weights: masks and rotary frequencies.
  std::vector<std::string> unused_tensors() const;
};

int64_t layers_with_experts(const models::DecoderConfig& config);

std::span<const Family> families();
const Family& family_of(std::string_view model_type);

}  // namespace tessera::detail
