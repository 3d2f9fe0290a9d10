#include "tessera/models/config.h"

#include <algorithm>
#include <cmath>

#include "tessera/base/detail/format.h"
#include "tessera/models/detail/family.h"
#include "tessera/models/detail/read_experts.h"
#include "tessera/models/detail/read_rope.h"

namespace tessera::models {
namespace {

using detail::Family;
using detail::text;

constexpr int64_t kMostLayers = 1024;

Activation read_activation(const ConfigFile& file, const std::string& key, Activation fallback) {
  if (!file.has(key)) return fallback;
  const std::string name = file.choice(
      key, {"silu", "swish", "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "relu"});
  if (name.starts_with("gelu")) return name == "gelu" ? Activation::gelu : Activation::gelu_tanh;
  return name == "relu" ? Activation::relu : Activation::silu;
}

void require_divisor(const ConfigFile& file, const char* key, int64_t divisor, const char* of,
                     int64_t value) {
  if (value % divisor != 0) file.refuse(key, text("it must divide {}, {}", of, value));
}

DecoderConfig read_gpt2(const ConfigFile& file) {
  // The common names are aliases, which win over GPT-2's own.
  const auto either = [&](const char* alias, const char* own) {
    return file.has(alias) ? alias : own;
  };
  const char* width = either("hidden_size", "n_embd");
  const char* heads = either("num_attention_heads", "n_head");
  require_divisor(file, heads, file.size(heads), width, file.size(width));
  file.require_off("scale_attn_weights", "true");
  file.require_off("scale_attn_by_inverse_layer_idx", "false");
  file.require_off("add_cross_attention", "false");
  return {.vocabulary = file.size("vocab_size"),
          .layers = file.size(either("num_hidden_layers", "n_layer"), {}, kMostLayers),
          .width = file.size(width),
          .hidden = file.size("n_inner", 4 * file.size(width)),
          .heads = file.size(heads),
          .model_type = "gpt2",
          .context = file.size(either("max_position_embeddings", "n_positions")),
          .eps = file.positive("layer_norm_epsilon", 1e-5),
          .activation = read_activation(file, "activation_function", Activation::gelu_tanh),
          .tied = file.flag("tie_word_embeddings", true),
          .attention_bias = true,
          .mlp_bias = true};
}

/// Whether a layer has the window, if the config has no list of them.
bool slides_by_default(const ConfigFile& file, const std::string& type, int64_t layer) {
  if (type == "qwen2_moe") return layer % 2 == 0 && layer < file.count("max_window_layers");
  if (type == "qwen3_moe") return true;
  if (type.starts_with("qwen")) return layer >= file.count("max_window_layers");
  if (type == "gemma2") return layer % 2 == 0;
  return type != "gemma3_text" || (layer + 1) % file.size("sliding_window_pattern", 6) != 0;
}

void read_windows(const ConfigFile& file, DecoderConfig& config) {
  const std::string& type = config.model_type;
  if (type == "llama" || type == "gpt_neox" || type == "granitemoe")
    return file.require_off("sliding_window");
  const bool has_window = file.has("sliding_window") &&
                          (!type.starts_with("qwen") || file.flag("use_sliding_window", false));
  // Transformers reads no list for these.
  const bool has_list = type != "phi3" && type != "mixtral" && type != "qwen3_moe";
  const std::vector<std::string> kinds =
      has_list ? file.names("layer_types") : std::vector<std::string>();
  if (!kinds.empty() && std::ssize(kinds) != config.layers) {
    file.refuse("layer_types",
                text("it must name the kind of each of the {} layers", config.layers));
  }
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    const bool slides = kinds.empty() ? has_window && slides_by_default(file, type, layer)
                                      : kinds[layer] != "full_attention";
    if (slides && !kinds.empty() && kinds[layer] != "sliding_attention") {
      file.refuse(
          "layer_types",
          text("\"{}\" is not implemented; use a model with full_attention and sliding_attention",
               kinds[layer]));
    }
    if (slides && !has_window)
      file.refuse("layer_types", "a layer slides, but there is no sliding_window in use");
    config.windows.push_back(slides ? std::optional(file.size("sliding_window")) : std::nullopt);
  }
}

void read_gemma(const ConfigFile& file, DecoderConfig& config) {
  const auto cap = [&](const char* key) {
    return file.has(key) ? std::optional(file.positive(key)) : std::nullopt;
  };
  config.activation = read_activation(file, "hidden_activation", Activation::gelu_tanh);
  config.attention_scale = 1 / std::sqrt(file.positive("query_pre_attn_scalar"));
  config.logit_softcap = cap("final_logit_softcapping");
  // Gemma 3 has the key too, but transformers does not apply it.
  if (config.model_type == "gemma2") config.attention_softcap = cap("attn_logit_softcapping");
}

/// No look-up can meet an id beyond the vocabulary, so such a one counts as none.
std::optional<int64_t> padding_token(const ConfigFile& file, int64_t vocabulary) {
  const std::vector<int64_t> ids = file.token_ids("pad_token_id");
  if (ids.size() != 1 || ids[0] < -vocabulary || ids[0] >= vocabulary) return std::nullopt;
  return ids[0];
}

DecoderConfig read_rotary_model(const ConfigFile& file, const std::string& type) {
  DecoderConfig config{.vocabulary = file.size("vocab_size"),
                       .layers = file.size("num_hidden_layers", {}, kMostLayers),
                       .width = file.size("hidden_size"),
                       .hidden = file.size("intermediate_size"),
                       .heads = file.size("num_attention_heads"),
                       .model_type = type,
                       .context = file.size("max_position_embeddings"),
                       .tied = file.flag("tie_word_embeddings", false)};
  if (type == "gpt_neox") {
    require_divisor(file, "num_attention_heads", config.heads, "hidden_size", config.width);
    config.eps = file.positive("layer_norm_eps", 1e-5);
    config.parallel_residual = file.flag("use_parallel_residual", true);
    config.mlp_bias = true;
  } else {
    config.kv_heads = file.size("num_key_value_heads", config.heads);
    require_divisor(file, "num_key_value_heads", config.kv_heads, "num_attention_heads",
                    config.heads);
    config.depth = file.size("head_dim", config.depth);
    config.eps = file.positive("rms_norm_eps", 1e-6);
    config.padding_token = padding_token(file, config.vocabulary);
    config.mlp_bias = (type == "llama" || type == "mistral") && file.flag("mlp_bias", false);
  }
  config.attention_bias = type == "qwen2_moe"
                              ? file.flag("qkv_bias", true)
                              : type == "qwen2" || (type != "phi3" && type != "mixtral" &&
                                                    file.flag("attention_bias", false));
  if (type.starts_with("gemma")) {
    read_gemma(file, config);
  } else {
    config.activation = read_activation(file, "hidden_act", Activation::silu);
  }
  if (!detail::family_of(type).block.mixture.empty()) detail::read_experts(file, config);
  read_windows(file, config);
  detail::read_rope(file, config);
  return config;
}

void check_kind_of_model(const ConfigFile& file, const Family& family) {
  for (const std::string& name : file.names("architectures")) {
    const std::string_view start = name == "LLaMAForCausalLM" ? "LLaMA" : family.class_name;
    const std::string_view kind =
        name.starts_with(start) ? std::string_view(name).substr(start.size()) : "";
    // Without its window a Mistral is a Llama, and some configs mix the two names.
    const bool is_sibling = (family.model_type == "llama" || family.model_type == "mistral") &&
                            (name == "LlamaForCausalLM" || name == "MistralForCausalLM");
    if (kind == "ForCausalLM" || kind == "LMHeadModel" || kind == "Model" || kind == "TextModel" ||
        is_sibling)
      continue;
    file.refuse("architectures", "that is not implemented; use a causal language model");
  }
  for (const char* key : {"quantization_config", "attention_chunk_size"}) file.require_off(key);
  file.require_off("per_layer_config", "{}");
  file.require_off("use_bidirectional_attention", "false");
  if (file.is_null("is_causal") || !file.flag("is_causal", true)) {
    file.refuse("is_causal", "attention to later tokens is not implemented; use a causal model");
  }
  file.choice("transformers_weights", {"model.safetensors", "model.safetensors.index.json"});
}

}  // namespace

bool ExpertsConfig::is_in_layer(int64_t layer) const {
  return count > 0 && std::ranges::count(dense_layers, layer) == 0;
}

DecoderConfig read_config(const std::string& path, const ReadConfigOptions& options) {
  ConfigFile file(path);
  if (options.sizes_only) {
    file = file.without({"rope_scaling", "rope_parameters", "quantization_config", "is_causal",
                         "transformers_weights"});
  }
  if (!file.has("model_type"))
    file.refuse("model_type", "it must be one of " + detail::join(model_types()));
  const std::string type = file.choice("model_type", model_types());
  const Family& family = detail::family_of(type);
  file = file.with_defaults(family.defaults);
  check_kind_of_model(file, family);
  return type == "gpt2" ? read_gpt2(file) : read_rotary_model(file, type);
}

// Checkpoints of tessera-train keep these words, and a resumed run compares them.
std::string to_string(const DecoderConfig& c) {
  const std::string sizes = text("{} layers, width {}, hidden {}", c.layers, c.width, c.hidden);
  if (c.model_type == "gpt2") {
    return text("{}, {} heads, {} GELU and eps {}", sizes, c.heads,
                c.activation == Activation::gelu ? "exact" : "approximate", c.eps);
  }
  std::string words = text("{}, {}/{} heads of depth {}, rope_theta {} and eps {}", sizes, c.heads,
                           c.kv_heads, c.depth, c.rope.theta, c.eps);
  if (c.model_type != "llama" && c.model_type != "mistral") words += ", as " + c.model_type;
  if (c.experts.count > 0) {
    words += text(", {} of {} experts with hidden {}", c.experts.top_k, c.experts.count,
                  c.experts.hidden);
  }
  if (c.rope.scaling != Rope::Scaling::none)
    words += text(", positions scaled by {}", c.rope.factor);
  const auto window =
      std::ranges::find_if(c.windows, [](std::optional<int64_t> w) { return w.has_value(); });
  return window == c.windows.end() ? words : words + text(", a window of {}", **window);
}

}  // namespace tessera::models
