#include "tools/train/byte_model.h"

#include <nlohmann/json.hpp>

#include "tessera/models/text/detail/text_steps.h"

namespace tessera::tools {
namespace {

using Json = nlohmann::json;

/// Each byte is a token, whose id is its value.
Json byte_tokenizer() {
  Json vocabulary;
  for (int byte = 0; byte < 256; ++byte) {
    vocabulary[detail::spell_bytes(std::string(1, static_cast<char>(byte)))] = byte;
  }
  const Json bytes = {{"type", "ByteLevel"},
                      {"add_prefix_space", false},
                      {"trim_offsets", false},
                      {"use_regex", false}};
  return {{"version", "1.0"},
          {"added_tokens", Json::array()},
          {"pre_tokenizer", bytes},
          {"decoder", bytes},
          {"model", {{"type", "BPE"}, {"vocab", vocabulary}, {"merges", Json::array()}}}};
}

}  // namespace

models::ModelFiles byte_model_files(const models::DecoderConfig& config) {
  Json described = {{"model_type", "llama"},
                    {"architectures", {"LlamaForCausalLM"}},
                    {"vocab_size", config.vocabulary},
                    {"num_hidden_layers", config.layers},
                    {"hidden_size", config.width},
                    {"intermediate_size", config.hidden},
                    {"num_attention_heads", config.heads},
                    {"num_key_value_heads", config.kv_heads},
                    {"head_dim", config.depth},
                    {"rms_norm_eps", config.eps},
                    {"rope_theta", config.rope.theta},
                    {"tie_word_embeddings", config.tied},
                    {"max_position_embeddings", config.context},
                    {"dtype", "float32"},
                    {"torch_dtype", "float32"},
                    {"bos_token_id", nullptr},
                    {"eos_token_id", nullptr}};
  // Transformers refuses a Llama whose heads do not divide its width, but takes the same model as
  // a Mistral without a window.
  if (config.width % config.heads != 0) {
    described.update({{"model_type", "mistral"},
                      {"architectures", {"MistralForCausalLM"}},
                      {"sliding_window", nullptr}});
  }
  if (config.experts.count > 0) {
    described.update({{"model_type", "mixtral"},
                      {"architectures", {"MixtralForCausalLM"}},
                      {"num_local_experts", config.experts.count},
                      {"num_experts_per_tok", config.experts.top_k}});
  }
  // Without a class, transformers would take Llama's tokenizer and add its special tokens.
  const Json tokenizer = {{"tokenizer_class", "PreTrainedTokenizerFast"},
                          {"model_max_length", config.context},
                          {"model_input_names", Json::array({"input_ids", "attention_mask"})},
                          {"clean_up_tokenization_spaces", false}};
  return {{"config.json", described.dump(2) + "\n"},
          {"tokenizer.json", byte_tokenizer().dump(2) + "\n"},
          {"tokenizer_config.json", tokenizer.dump(2) + "\n"}};
}

}  // namespace tessera::tools
