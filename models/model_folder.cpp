#include "tessera/models/model_folder.h"

#include <filesystem>

#include "tessera/base/error.h"
#include "tessera/checkpoint/pretrained.h"
#include "tessera/models/config_file.h"
#include "tessera/models/detail/expert_files.h"
#include "tessera/models/detail/family.h"
#include "tessera/models/detail/json_file.h"

namespace tessera::models {
namespace {

bool has_file(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::exists(path, ignored);
}

std::string config_in(const std::string& folder) {
  if (std::error_code ignored; !std::filesystem::is_directory(folder, ignored)) {
    throw Error(
        folder +
        ": there is no such folder; give one that holds config.json and the safetensors files");
  }
  if (has_file(folder + "/adapter_config.json")) {
    throw Error(folder +
                ": it holds a PEFT adapter, which is not read; merge it into its model with PEFT's "
                "merge_and_unload, or remove adapter_config.json to load the model alone");
  }
  return (std::filesystem::path(folder) / "config.json").string();
}

/// The text of the token with which the tokenizer ends a text or a turn; empty if it names none.
std::string end_of_turn(const std::string& folder) {
  const std::string path = folder + "/tokenizer_config.json";
  if (!has_file(path)) return "";
  const nlohmann::json settings = detail::read_json_file(path);
  for (const char* place : {"/eos_token", "/eos_token/content"}) {
    const nlohmann::json::json_pointer key(place);
    if (settings.contains(key) && settings[key].is_string()) return settings[key];
  }
  return "";
}

/// Each with the value at which it does nothing.
constexpr std::pair<const char*, const char*> kUnappliedSettings[] = {
    {"num_beams", "1"},
    {"no_repeat_ngram_size", "0"},
    {"min_length", "0"},
    {"min_new_tokens", "0"},
    {"bad_words_ids", "[]"},
    {"suppress_tokens", "[]"},
    {"begin_suppress_tokens", "[]"},
    {"sequence_bias", "[]"},
    {"forced_bos_token_id", "null"},
    {"forced_eos_token_id", "null"},
    {"stop_strings", "[]"}};

/// The half type in which all of the model's weights are stored, or else float32.
DType narrowest_exact_dtype(const nn::Module& model, const SafetensorsReader& files,
                            const PretrainedOptions& options) {
  const std::string& prefix = options.optional_prefix;
  std::optional<DType> common;
  const auto consider = [&](const std::string& wanted) {
    const bool shortened = !files.contains(wanted) && wanted.starts_with(prefix);
    const std::string name = wanted.substr(shortened ? prefix.size() : 0);
    if (!files.contains(name)) return;
    const DType dtype = files.info(name).dtype;
    common = promote_types(common.value_or(dtype), dtype);
  };
  for (const nn::NamedParameter& named : model.named_parameters()) {
    consider(named.name);
    for (const PretrainedOptions::Part& part : options.parts_of(named)) consider(part.name);
  }
  return common && compute_type(*common) == DType::float32 ? *common : DType::float32;
}

}  // namespace

ModelFolder::ModelFolder(std::string folder)
    : path(std::move(folder)), config(read_config(config_in(path))) {
  const ConfigFile file(config_in(path));
  end_tokens =
      file.with_defaults(detail::family_of(config.model_type).defaults).token_ids("eos_token_id");
  // Older models have these settings in config.json.
  const std::string own_file = path + "/generation_config.json";
  const ConfigFile generation = has_file(own_file) ? ConfigFile(own_file) : file;
  if (!generation.token_ids("eos_token_id").empty())
    end_tokens = generation.token_ids("eos_token_id");
  repetition_penalty = generation.positive("repetition_penalty", 1);
  for (const auto& [key, neutral] : kUnappliedSettings) {
    if (!generation.is_off(key, neutral)) unapplied_settings.emplace_back(key);
  }
}

int64_t ModelFolder::load_weights(const Decoder& model, const LoadWeightsOptions& options) const {
  const detail::Family& family = detail::family_of(model.config().model_type);
  const SafetensorsReader files = SafetensorsReader::open(path);
  PretrainedOptions reading{std::string(family.prefix), family.unused_tensors()};
  reading.parts_of = [&](const nn::NamedParameter& named) {
    return detail::in_other_form(family, named);
  };
  reading.dtype = options.dtype ? *options.dtype : narrowest_exact_dtype(model, files, reading);
  load_pretrained(model, model.mesh(), files, reading);
  return files.bytes_read();
}

Tokenizer ModelFolder::load_tokenizer() const { return Tokenizer::load(path + "/tokenizer.json"); }

JsonlOptions ModelFolder::data_options(int64_t batch, int64_t length) const {
  JsonlOptions options{.batch = batch,
                       .length = length,
                       .tokenizer = load_tokenizer(),
                       .vocabulary = config.vocabulary};
  // A chat model lists several, and has learnt to end its answers with the tokenizer's.
  const std::string preferred = end_of_turn(path);
  for (const int64_t token : end_tokens) {
    // A default of transformers may lie beyond a small vocabulary.
    if (token < config.vocabulary &&
        (!options.end_token || options.tokenizer->decode(token) == preferred)) {
      options.end_token = token;
    }
  }
  return options;
}

bool ModelFolder::has_chat_template() const {
  const std::string settings = path + "/tokenizer_config.json";
  return has_file(path + "/chat_template.jinja") || has_file(path + "/chat_template.json") ||
         (has_file(settings) && ConfigFile(settings).has("chat_template"));
}

}  // namespace tessera::models
