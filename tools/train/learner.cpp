#include "tools/train/learner.h"

#include <sstream>

#include "tessera/base/detail/format.h"
#include "tessera/base/detail/utf8.h"
#include "tessera/models/generation.h"
#include "tessera/models/plans.h"
#include "tessera/nn/lora.h"
#include "tessera/nn/quantize.h"
#include "tessera/ops/random.h"

namespace tessera::tools {
namespace {

models::DecoderConfig config_for(const TrainFlags& flags,
                                 const std::optional<models::ModelFolder>& folder) {
  models::DecoderConfig config = folder ? folder->config : flags.llama();
  config.dropout = flags.dropout;
  config.recompute = flags.recompute;
  return config;
}

/// The patterns of the layers that `--lora-layers` names by their ends.
std::vector<std::string> adapted_layers(const std::string& names,
                                        const models::DecoderConfig& config) {
  const std::vector<std::string> all = models::projection_patterns(config);
  std::vector<std::string> chosen;
  std::istringstream list(names);
  for (std::string name; std::getline(list >> std::ws, name, ',');) {
    const auto is_named = [&](const std::string& pattern) { return pattern.ends_with("." + name); };
    if (std::ranges::none_of(all, is_named)) {
      detail::fail("--lora-layers: no layer is called \"{}\"; give the ends of some of {}", name,
                   detail::join(all));
    }
    std::ranges::copy_if(all, std::back_inserter(chosen), is_named);
  }
  return chosen.empty() ? all : chosen;
}

}  // namespace

Learner::Learner(const TrainFlags& flags, const std::optional<models::ModelFolder>& folder,
                 const DeviceMesh& mesh)
    : model(config_for(flags, folder)) {
  if (flags.lora > 0) {
    nn::add_lora(model, {adapted_layers(flags.lora_layers, model.config()), flags.lora,
                         flags.lora_alpha > 0 ? std::optional(flags.lora_alpha) : std::nullopt});
  }
  if (flags.int8) nn::quantize(model);
  models::shard(model, mesh, {flags.sequence_parallel, flags.bfloat16});
  manual_seed(flags.seed);
  folder ? void(folder->load_weights(model)) : nn::initialize(model, mesh);
  if (!flags.int8)
    trainer.emplace(model, models::TrainerOptions{flags.lr, flags.clip, flags.micro_batches});
}

std::string Learner::sample(std::vector<int64_t> tokens, int64_t count,
                            const models::JsonlOptions& text) const {
  models::Generator generator(model, {.temperature = 0.7});
  generator.feed({tokens});
  for (; count > 0; --count) {
    const int64_t token = generator.next()[0];
    if (token == text.end_token) break;
    tokens.push_back(token);
  }
  std::string bytes;
  for (const int64_t token : tokens) {
    bytes +=
        text.tokenizer ? text.tokenizer->decode(token) : std::string(1, static_cast<char>(token));
  }
  return detail::replace_control_characters(bytes, U"\n");
}

}  // namespace tessera::tools
