#include "examples/common/model_folder.h"

#include <filesystem>

#include <fmt/core.h>

#include "tessera/base/error.h"

#include "examples/common/config_file.h"

namespace tessera::examples {
namespace {

constexpr int64_t kMostLayers = 1024;

// Where a key may be left out, the fallback is that of transformers.

ModelFolder describe_gpt2(const std::string& path, const ConfigFile& file,
                          const TrainingOptions& training) {
  // The common names are aliases, which win over GPT-2's own.
  const auto either = [&](const char* alias, const char* own) {
    return file.has(alias) ? alias : own;
  };
  const char* width = either("hidden_size", "n_embd");
  const char* heads = either("num_attention_heads", "n_head");
  Gpt2Config config{.vocabulary = file.size("vocab_size", 50257),
                    .context = file.size(either("max_position_embeddings", "n_positions"), 1024),
                    .layers = file.size(either("num_hidden_layers", "n_layer"), 12, kMostLayers),
                    .width = file.size(width, 768),
                    .heads = file.size(heads, 12)};
  config.hidden = file.size("n_inner", config.hidden);
  config.eps = file.positive("layer_norm_epsilon", 1e-5);
  config.approximate_gelu =
      file.choice("activation_function", {"gelu_new", "gelu_pytorch_tanh", "gelu"}) != "gelu";
  config.tied = file.flag("tie_word_embeddings", true);
  config.training = training;
  if (config.width % config.heads != 0) {
    file.refuse(heads, fmt::format("it must divide {}, {}", width, config.width));
  }
  file.require_off("scale_attn_weights", true);
  file.require_off("scale_attn_by_inverse_layer_idx", false);
  file.require_off("add_cross_attention", false);
  // Older files store the causal mask.
  return {ShardableModel(config),
          path,
          {"transformer.", {"transformer.h.*.attn.bias", "transformer.h.*.attn.masked_bias"}},
          config.context};
}

double rope_theta(const ConfigFile& file) {
  // The older name replaces the whole of the newer section, unless it is empty.
  const ConfigFile scaling = file.section("rope_scaling");
  const ConfigFile rope = scaling.empty() ? file.section("rope_parameters") : scaling;
  const char* kind = rope.has("rope_type") ? "rope_type" : "type";
  rope.choice(kind, {"default"});
  if (!rope.has(kind)) rope.require_off("factor", 1);
  rope.require_off("partial_rotary_factor", 1);
  file.require_off("partial_rotary_factor", 1);
  file.require_off("rope_interleaved", false);
  return rope.positive("rope_theta", file.positive("rope_theta", 10000));
}

/// No look-up can meet an id beyond the vocabulary, so such a one counts as none.
std::optional<int64_t> padding_token(const ConfigFile& file, int64_t vocabulary) {
  const std::vector<int64_t> ids = file.token_ids("pad_token_id");
  if (ids.size() != 1 || ids[0] < -vocabulary || ids[0] >= vocabulary) return std::nullopt;
  return ids[0];
}

ModelFolder describe_llama(const std::string& path, const ConfigFile& file,
                           const TrainingOptions& training) {
  const int64_t heads = file.size("num_attention_heads");
  LlamaConfig config{.vocabulary = file.size("vocab_size"),
                     .layers = file.size("num_hidden_layers", {}, kMostLayers),
                     .width = file.size("hidden_size"),
                     .hidden = file.size("intermediate_size"),
                     .heads = heads,
                     .kv_heads = file.size("num_key_value_heads", heads)};
  config.depth = file.size("head_dim", config.depth);
  config.eps = file.positive("rms_norm_eps", 1e-6);
  config.rope_theta = rope_theta(file);
  config.tied = file.flag("tie_word_embeddings", false);
  config.training = training;
  config.padding_token = padding_token(file, config.vocabulary);
  config.attention_bias = file.flag("attention_bias", false);
  config.mlp_bias = file.flag("mlp_bias", false);
  if (heads % config.kv_heads != 0) {
    file.refuse("num_key_value_heads",
                "it must divide num_attention_heads, " + std::to_string(heads));
  }
  if (config.depth < 2 || config.depth % 2 != 0) {
    file.refuse(
        file.has("head_dim") ? "head_dim" : "hidden_size",
        "rotary positions need heads of an even depth, not " + std::to_string(config.depth));
  }
  file.choice("hidden_act", {"silu", "swish"});
  file.require_off("sliding_window");
  file.require_off("attention_chunk_size");
  return {ShardableModel(config),
          path,
          {"model.", {"model.layers.*.self_attn.rotary_emb.inv_freq", "model.rotary_emb.inv_freq"}},
          file.size("max_position_embeddings", 2048)};
}

ModelFolder describe(const std::string& path, const ConfigFile& file,
                     const TrainingOptions& training) {
  if (!file.has("model_type")) file.refuse("model_type", "it must be gpt2 or llama");
  const std::string type = file.choice("model_type", {"gpt2", "llama", "mistral"});
  const bool is_gpt2 = type == "gpt2";
  // Without its window a Mistral is a Llama, but for the defaults.
  if (type == "mistral") {
    if (!file.is_null("sliding_window")) {
      file.refuse("sliding_window", "a window is not implemented; use a model where it is null");
    }
    file.size("num_key_value_heads");
    file.size("max_position_embeddings");
  }
  for (const std::string& name : file.names("architectures")) {
    if (is_gpt2 ? name != "GPT2LMHeadModel" && name != "GPT2Model"
                : name != "LlamaForCausalLM" && name != "LLaMAForCausalLM" &&
                      name != "LlamaModel" && name != "MistralForCausalLM") {
      file.refuse("architectures",
                  "that is not implemented; use a GPT2LMHeadModel or a LlamaForCausalLM");
    }
  }
  file.require_off("quantization_config");
  if (file.is_null("is_causal") || !file.flag("is_causal", true)) {
    file.refuse("is_causal", "attention to later tokens is not implemented; use a causal model");
  }
  file.choice("transformers_weights", {"model.safetensors", "model.safetensors.index.json"});
  return is_gpt2 ? describe_gpt2(path, file, training) : describe_llama(path, file, training);
}

/// The half type in which all of the model's weights are stored, or else float32.
DType narrowest_exact_dtype(const nn::Module& model, const SafetensorsReader& files,
                            const std::string& optional_prefix) {
  std::optional<DType> common;
  for (const nn::NamedParameter& named : model.named_parameters()) {
    const bool shortened = !files.contains(named.name) && named.name.starts_with(optional_prefix);
    const std::string name = named.name.substr(shortened ? optional_prefix.size() : 0);
    if (!files.contains(name)) continue;
    const DType dtype = files.info(name).dtype;
    common = promote_types(common.value_or(dtype), dtype);
  }
  return common && compute_type(*common) == DType::float32 ? *common : DType::float32;
}

}  // namespace

ModelFolder ModelFolder::open(const std::string& path, const TrainingOptions& training) {
  const std::filesystem::path folder = path;
  std::error_code ignored;
  if (!std::filesystem::is_directory(folder, ignored)) {
    throw Error(
        path +
        ": there is no such folder; give one that holds config.json and the safetensors files");
  }
  const ConfigFile file((folder / "config.json").string());
  ModelFolder described = describe(path, file, training);
  described.end_tokens = file.token_ids("eos_token_id");
  if (const auto generation = folder / "generation_config.json";
      std::filesystem::exists(generation, ignored)) {
    const std::vector<int64_t> ids = ConfigFile(generation.string()).token_ids("eos_token_id");
    if (!ids.empty()) described.end_tokens = ids;
  }
  return described;
}

ModelFolder ModelFolder::sizes_only(const std::string& path, const TrainingOptions& training) {
  std::error_code ignored;
  const ConfigFile file(std::filesystem::is_directory(path, ignored) ? path + "/config.json"
                                                                     : path);
  return describe(path,
                  file.without({"rope_scaling", "rope_parameters", "quantization_config",
                                "is_causal", "transformers_weights"}),
                  training);
}

int64_t ModelFolder::load(const DeviceMesh& mesh) const {
  nn::parallelize(*model, mesh, plan);
  const SafetensorsReader files = SafetensorsReader::open(path);
  PretrainedOptions as_stored = weights;
  as_stored.dtype = narrowest_exact_dtype(*model, files, weights.optional_prefix);
  load_pretrained(*model, mesh, files, as_stored);
  return files.bytes_read();
}

int64_t ModelFolder::read_weights(const DeviceMesh& mesh) const {
  const SafetensorsReader files = SafetensorsReader::open(path);
  load_pretrained(*model, mesh, files, weights);
  return files.bytes_read();
}

}  // namespace tessera::examples
