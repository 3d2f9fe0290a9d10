#include <filesystem>

#include <nlohmann/json.hpp>

#include "tessera/base/detail/format.h"
#include "tessera/checkpoint/checkpoint.h"
#include "tessera/checkpoint/detail/agreement.h"
#include "tessera/checkpoint/detail/atomic_file.h"
#include "tessera/checkpoint/detail/staged_folder.h"
#include "tessera/models/export.h"
#include "tessera/nn/detail/low_rank_adapter.h"

namespace tessera::models {
namespace {

using detail::LowRankAdapter;

constexpr const char* kAdapterWeights = "adapter_model.safetensors";
constexpr const char* kAdapterConfig = "adapter_config.json";

/// A model's adapters under PEFT's names, with its config.
struct PeftAdapters : nn::Module {
  PeftAdapters(const nn::Module& model, const std::string& base_model) {
    for (const auto& [name, part] : model.named_modules()) {
      const LowRankAdapter* adapter = LowRankAdapter::of(*part);
      if (adapter == nullptr) continue;
      add(detail::text("base_model.model.{}.lora_A.weight", name), adapter->a);
      add(detail::text("base_model.model.{}.lora_B.weight", name), adapter->b);
      if (config.is_null()) {
        config = {{"peft_type", "LORA"},
                  {"task_type", "CAUSAL_LM"},
                  {"base_model_name_or_path", base_model},
                  {"r", adapter->rank()},
                  {"lora_alpha", adapter->alpha},
                  {"lora_dropout", adapter->dropout},
                  {"fan_in_fan_out", static_cast<const nn::Linear*>(part)->is_transposed()},
                  {"bias", "none"},
                  {"inference_mode", true}};
      }
      config["target_modules"].push_back(name);
      if (config["r"] != adapter->rank()) config["rank_pattern"][name] = adapter->rank();
      if (config["lora_alpha"] != adapter->alpha) config["alpha_pattern"][name] = adapter->alpha;
    }
    if (config.is_null())
      detail::fail("export_adapter: the model has no adapter; give it some with nn::add_lora");
  }

  nlohmann::json config;
};

}  // namespace

void check_adapter_folder(const std::string& folder) {
  if (std::error_code ignored; std::filesystem::exists(folder + "/config.json", ignored)) {
    detail::fail(
        "{}: it holds a model, to which transformers would apply the adapter; export the adapter "
        "to another folder",
        folder);
  }
}

void export_adapter(const World& world, const std::string& folder, const nn::Module& model,
                    const std::string& base_model) {
  const PeftAdapters adapters(model, base_model);
  if (world.is_dry_run()) return;
  std::optional<detail::StagedFolder> staged;
  detail::on_every_rank(world, [&] {
    if (world.rank() != 0) return;
    check_adapter_folder(folder);
    detail::write_atomically(
        staged.emplace(folder).path_of(kAdapterConfig),
        adapters.config.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + "\n");
  });
  export_safetensors(
      world, detail::first_text(world, staged ? staged->path_of(kAdapterWeights) : ""), adapters);
  detail::on_every_rank(world, [&] {
    if (staged) staged->commit({kAdapterWeights, kAdapterConfig});
  });
}

}  // namespace tessera::models
