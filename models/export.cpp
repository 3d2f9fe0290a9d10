#include "tessera/models/export.h"

#include <algorithm>
#include <filesystem>
#include <iostream>

#include "tessera/base/error.h"
#include "tessera/checkpoint/checkpoint.h"
#include "tessera/checkpoint/detail/agreement.h"
#include "tessera/checkpoint/detail/atomic_file.h"
#include "tessera/checkpoint/detail/files.h"
#include "tessera/checkpoint/detail/staged_folder.h"
#include "tessera/models/detail/json_file.h"
#include "tessera/nn/detail/low_rank_adapter.h"

namespace tessera::models {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr const char* kWeights = "model.safetensors";
constexpr const char* kConfig = "config.json";
constexpr const char* kTemplates = "additional_chat_templates";
/// What else transformers reads with a model. One that stayed from an earlier model would change
/// the new one's tokens.
constexpr const char* kCompanions[] = {"generation_config.json",
                                       "tokenizer.json",
                                       "tokenizer_config.json",
                                       "special_tokens_map.json",
                                       "added_tokens.json",
                                       "vocab.json",
                                       "merges.txt",
                                       "tokenizer.model",
                                       "chat_template.jinja",
                                       "chat_template.json",
                                       kTemplates};

/// The config comes last, since no reader opens a folder without it.
std::vector<std::string> replaced_names() {
  std::vector<std::string> names(std::begin(kCompanions), std::end(kCompanions));
  names.insert(names.end(), {kWeights, kConfig});
  return names;
}

bool has_entry(const std::string& folder, const std::string& name) {
  std::error_code ignored;
  return fs::exists(detail::path_in(folder, name), ignored);
}

bool holds_model(const std::string& folder) {
  constexpr const char* kWeightFiles[] = {kWeights, "model.safetensors.index.json",
                                          "pytorch_model.bin", "pytorch_model.bin.index.json"};
  return std::ranges::any_of(kWeightFiles,
                             [&](const char* name) { return has_entry(folder, name); });
}

std::string config_text(Json config) {
  // Otherwise transformers would round the weights to the type that they once had.
  config["dtype"] = config["torch_dtype"] = "float32";
  config.erase("transformers_weights");
  return config.dump(2) + "\n";
}

}  // namespace

ModelFiles model_files(const ModelFolder& source) {
  const std::string& folder = source.path;
  ModelFiles files = {
      {kConfig, config_text(detail::read_json_file(detail::path_in(folder, kConfig)))}};
  std::vector<std::string> names(std::begin(kCompanions), std::end(kCompanions));
  for (const std::string& name : detail::names_in(detail::path_in(folder, kTemplates))) {
    names.push_back(detail::path_in(kTemplates, name));
  }
  for (const std::string& name : names) {
    const std::string path = detail::path_in(folder, name);
    if (std::error_code ignored; !fs::is_regular_file(path, ignored)) continue;
    const detail::InputFile file(path);
    files[name] = file.read(0, file.size(), "the file");
  }
  return files;
}

void check_export_folder(const std::string& folder) {
  if (has_entry(folder, "adapter_config.json")) {
    throw Error(folder +
                ": it holds an adapter, which transformers would apply to the exported model; "
                "export to another folder");
  }
  for (const std::string& name : replaced_names()) {
    const std::string path = detail::path_in(folder, name);
    if (std::error_code ignored;
        name != kTemplates && fs::is_directory(fs::symlink_status(path, ignored))) {
      throw Error(path + ": it is a folder, where a file belongs; export to another folder");
    }
    if (has_entry(folder, name) && !holds_model(folder)) {
      throw Error(path +
                  ": the export would replace or remove it, and the folder holds no model that it "
                  "could belong to; move it, or export to another folder");
    }
  }
}

void export_model(const World& world, const std::string& folder, const nn::Module& model,
                  const ModelFiles& files) {
  for (const auto& [name, part] : model.named_modules()) {
    if (detail::LowRankAdapter::of(*part) == nullptr) continue;
    throw Error("export_model: the layer \"" + name +
                "\" has an adapter; call nn::merge_lora first, or use export_adapter");
  }
  if (world.is_dry_run()) return;
  std::optional<detail::StagedFolder> staged;
  detail::on_every_rank(world, [&] {
    if (world.rank() != 0) return;
    check_export_folder(folder);
    staged.emplace(folder);
    for (const auto& [name, bytes] : files) {
      detail::make_folders(fs::path(staged->path_of(name)).parent_path());
      detail::write_atomically(staged->path_of(name), bytes);
    }
  });
  export_safetensors(world, detail::first_text(world, staged ? staged->path_of(kWeights) : ""),
                     model);
  detail::on_every_rank(world, [&] {
    if (!staged) return;
    std::string removed;
    for (const char* name : kCompanions) {
      if (!has_entry(folder, name) || fs::exists(staged->path_of(name))) continue;
      removed += (removed.empty() ? "" : ", ") + std::string(name);
    }
    staged->commit(replaced_names());
    if (!removed.empty())
      std::cerr << "warning: " << folder << ": removed with the earlier model: " << removed << '\n';
  });
}

}  // namespace tessera::models
