#include "tessera/models/detail/family.h"

#include <algorithm>

#include "tessera/base/detail/format.h"

namespace tessera {
namespace detail {
namespace {

constexpr std::string_view kQNorm = "self_attn.q_norm";
constexpr std::string_view kKNorm = "self_attn.k_norm";

constexpr BlockNames gemma_block(bool norms_heads) {
  return {.q_norm = norms_heads ? kQNorm : "",
          .k_norm = norms_heads ? kKNorm : "",
          .attention_output_norm = "post_attention_layernorm",
          .mlp_norm = "pre_feedforward_layernorm",
          .mlp_output_norm = "post_feedforward_layernorm"};
}

// clang-format off
constexpr Family kFamilies[] = {
    {.model_type = "gpt2", .class_name = "GPT2",
     .defaults = R"({"vocab_size": 50257, "n_positions": 1024, "n_layer": 12, "n_embd": 768,
         "n_head": 12, "layer_norm_epsilon": 1e-5, "activation_function": "gelu_new",
         "tie_word_embeddings": true, "eos_token_id": 50256})",
     .prefix = "transformer.", .embedding = "transformer.wte", .positions = "transformer.wpe",
     .blocks = "transformer.h", .final_norm = "transformer.ln_f",
     .block = {.attention_norm = "ln_1", .q = "", .k = "", .v = "", .qkv = "attn.c_attn",
               .o = "attn.c_proj", .mlp_norm = "ln_2", .gate = "", .up = "mlp.c_fc",
               .down = "mlp.c_proj"},
     .norm = Family::Norm::layer, .transposed = true},

    {.model_type = "llama", .class_name = "Llama",
     .defaults = R"({"vocab_size": 32000, "num_hidden_layers": 32, "hidden_size": 4096,
         "intermediate_size": 11008, "num_attention_heads": 32, "max_position_embeddings": 2048,
         "eos_token_id": 2})"},

    {.model_type = "mistral", .class_name = "Mistral",
     .defaults = R"({"vocab_size": 32000, "num_hidden_layers": 32, "hidden_size": 4096,
         "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8,
         "max_position_embeddings": 131072, "sliding_window": 4096, "eos_token_id": 2})"},

    {.model_type = "qwen2", .class_name = "Qwen2",
     .defaults = R"({"vocab_size": 151936, "num_hidden_layers": 32, "hidden_size": 4096,
         "intermediate_size": 22016, "num_attention_heads": 32, "num_key_value_heads": 32,
         "max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28})",
     .output_takes_bias = false},

    {.model_type = "qwen3", .class_name = "Qwen3",
     .defaults = R"({"vocab_size": 151936, "num_hidden_layers": 32, "hidden_size": 4096,
         "intermediate_size": 22016, "num_attention_heads": 32, "num_key_value_heads": 32,
         "head_dim": 128, "max_position_embeddings": 32768, "sliding_window": 4096,
         "max_window_layers": 28})",
     .block = {.q_norm = kQNorm, .k_norm = kKNorm}},

    {.model_type = "gemma2", .class_name = "Gemma2",
     .defaults = R"({"vocab_size": 256000, "num_hidden_layers": 26, "hidden_size": 2304,
         "intermediate_size": 9216, "num_attention_heads": 8, "num_key_value_heads": 4,
         "head_dim": 256, "max_position_embeddings": 8192, "tie_word_embeddings": true,
         "query_pre_attn_scalar": 256, "sliding_window": 4096, "final_logit_softcapping": 30,
         "attn_logit_softcapping": 50, "pad_token_id": 0, "eos_token_id": 1})",
     .block = gemma_block(false), .norm = Family::Norm::rms_from_one, .scales_embeddings = true},

    {.model_type = "gemma3_text", .class_name = "Gemma3",
     .defaults = R"({"vocab_size": 262208, "num_hidden_layers": 26, "hidden_size": 2304,
         "intermediate_size": 9216, "num_attention_heads": 8, "num_key_value_heads": 4,
         "head_dim": 256, "max_position_embeddings": 131072, "tie_word_embeddings": true,
         "query_pre_attn_scalar": 256, "sliding_window": 4096, "pad_token_id": 0,
         "eos_token_id": 1})",
     .block = gemma_block(true), .norm = Family::Norm::rms_from_one, .scales_embeddings = true},

    {.model_type = "phi3", .class_name = "Phi3",
     .defaults = R"({"vocab_size": 32064, "num_hidden_layers": 32, "hidden_size": 3072,
         "intermediate_size": 8192, "num_attention_heads": 32, "max_position_embeddings": 4096,
         "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "pad_token_id": 32000,
         "eos_token_id": 32000})",
     .block = {.q = "", .k = "", .v = "", .qkv = "self_attn.qkv_proj", .gate = "", .up = "",
               .gate_up = "mlp.gate_up_proj"}},

    {.model_type = "gpt_neox", .class_name = "GPTNeoX",
     .defaults = R"({"vocab_size": 50432, "num_hidden_layers": 44, "hidden_size": 6144,
         "intermediate_size": 24576, "num_attention_heads": 64, "max_position_embeddings": 2048,
         "hidden_act": "gelu", "attention_bias": true, "eos_token_id": 2})",
     .prefix = "gpt_neox.", .embedding = "gpt_neox.embed_in", .blocks = "gpt_neox.layers",
     .final_norm = "gpt_neox.final_layer_norm", .head = "embed_out",
     .block = {.q = "", .k = "", .v = "", .qkv = "attention.query_key_value",
               .o = "attention.dense", .gate = "", .up = "mlp.dense_h_to_4h",
               .down = "mlp.dense_4h_to_h"},
     .norm = Family::Norm::layer, .qkv_by_head = true},

    {.model_type = "mixtral", .class_name = "Mixtral",
     .defaults = R"({"vocab_size": 32000, "num_hidden_layers": 32, "hidden_size": 4096,
         "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8,
         "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "num_local_experts": 8,
         "num_experts_per_tok": 2, "router_aux_loss_coef": 0.001, "eos_token_id": 2})",
     .block = {.gate = "", .up = "", .down = "", .mixture = "mlp"},
     .other_experts = {"block_sparse_moe",
                       {.gate_up = "experts.{}.w1.weight", .down = "experts.{}.w2.weight"},
                       "experts.{}.w3.weight"}},

    {.model_type = "qwen2_moe", .class_name = "Qwen2Moe",
     .defaults = R"({"vocab_size": 151936, "num_hidden_layers": 24, "hidden_size": 2048,
         "intermediate_size": 5632, "num_attention_heads": 16, "num_key_value_heads": 16,
         "max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28,
         "num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408,
         "shared_expert_intermediate_size": 5632, "router_aux_loss_coef": 0.001})",
     .block = {.mixture = "mlp"}, .output_takes_bias = false},

    {.model_type = "qwen3_moe", .class_name = "Qwen3Moe",
     .defaults = R"({"vocab_size": 151936, "num_hidden_layers": 24, "hidden_size": 2048,
         "intermediate_size": 6144, "num_attention_heads": 32, "num_key_value_heads": 4,
         "max_position_embeddings": 32768, "sliding_window": 4096, "num_experts": 128,
         "num_experts_per_tok": 8, "moe_intermediate_size": 768, "router_aux_loss_coef": 0.001})",
     .block = {.q_norm = kQNorm, .k_norm = kKNorm, .mixture = "mlp"}},

    {.model_type = "granitemoe", .class_name = "GraniteMoe",
     .defaults = R"({"vocab_size": 32000, "num_hidden_layers": 32, "hidden_size": 4096,
         "intermediate_size": 11008, "num_attention_heads": 32, "max_position_embeddings": 2048,
         "num_local_experts": 8, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.001,
         "eos_token_id": 2})",
     .block = {.gate = "", .up = "", .down = "", .mixture = "block_sparse_moe"},
     .experts = {"router.layer.weight", "input_linear.weight", "output_linear.weight"},
     .other_experts = {"block_sparse_moe", {.router = "router.weight"}, ""}},
};
// clang-format on

}  // namespace

std::string Family::in_blocks(std::string_view part) const {
  return text("{}.*{}{}", blocks, part.empty() ? "" : ".", part);
}

std::vector<std::string> Family::unused_tensors() const {
  const std::string attention = in_blocks(block.o.substr(0, block.o.find('.')));
  return {attention + ".bias", attention + ".masked_bias", attention + ".rotary_emb.inv_freq",
          text("{}rotary_emb.inv_freq", prefix)};
}

int64_t layers_with_experts(const models::DecoderConfig& config) {
  int64_t count = 0;
  for (int64_t layer = 0; layer < config.layers; ++layer)
    count += config.experts.is_in_layer(layer) ? 1 : 0;
  return count;
}

std::span<const Family> families() { return kFamilies; }

const Family& family_of(std::string_view model_type) {
  const Family* found = std::ranges::find(kFamilies, model_type, &Family::model_type);
  if (found == std::end(kFamilies)) {
    fail("Decoder: there is no model_type \"{}\"; use one of {}", model_type,
         join(models::model_types()));
  }
  return *found;
}

}  // namespace detail

std::vector<std::string> models::model_types() {
  std::vector<std::string> names;
  for (const detail::Family& family : detail::families()) names.emplace_back(family.model_type);
  return names;
}

}  // namespace tessera
