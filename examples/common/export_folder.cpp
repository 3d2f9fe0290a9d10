#include "examples/common/export_folder.h"

#include <filesystem>
#include <fstream>

#include "tessera/base/error.h"

#include "examples/text/json_file.h"

namespace tessera::examples {
namespace {

namespace fs = std::filesystem;

void write_config(const fs::path& folder, nlohmann::json config) {
  std::error_code ignored;
  fs::create_directories(folder, ignored);
  // Otherwise transformers would round the weights to the type that they once had.
  config["dtype"] = config["torch_dtype"] = "float32";
  if (!(std::ofstream(folder / "config.json") << config.dump(2) << std::endl)) {
    throw Error((folder / "config.json").string() +
                ": it cannot be written; give --export a writable folder");
  }
}

}  // namespace

void write_model_files(const std::string& folder, const LlamaConfig& config, int64_t context) {
  write_config(folder, {{"model_type", "llama"},
                        {"architectures", {"LlamaForCausalLM"}},
                        {"vocab_size", config.vocabulary},
                        {"num_hidden_layers", config.layers},
                        {"hidden_size", config.width},
                        {"intermediate_size", config.hidden},
                        {"num_attention_heads", config.heads},
                        {"num_key_value_heads", config.kv_heads},
                        {"head_dim", config.depth},
                        {"rms_norm_eps", config.eps},
                        {"rope_theta", config.rope_theta},
                        {"tie_word_embeddings", config.tied},
                        {"max_position_embeddings", context},
                        {"bos_token_id", nullptr},
                        {"eos_token_id", nullptr}});
}

void write_model_files(const std::string& folder, const std::string& source) {
  write_config(folder, read_json_file((fs::path(source) / "config.json").string()));
  for (const char* name : {"generation_config.json", "tokenizer.json", "tokenizer_config.json",
                           "special_tokens_map.json"}) {
    const fs::path from = fs::path(source) / name;
    const fs::path to = fs::path(folder) / name;
    // Through streams, so that a read-only source does not make a read-only copy.
    if (fs::exists(from) && !(std::ofstream(to, std::ios::binary)
                              << std::ifstream(from, std::ios::binary).rdbuf() << std::flush)) {
      throw Error(from.string() + ": it cannot be copied to " + to.string());
    }
  }
}

}  // namespace tessera::examples
