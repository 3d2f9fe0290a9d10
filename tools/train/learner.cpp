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

models::TrainerOptions trainer_options(const TrainFlags& flags, const DeviceMesh& mesh) {
  const auto size = [&](const char* name) { return size_along(mesh, name); };
  return {.lr = flags.lr,
          .clip = flags.clip,
          .micro_batches = flags.has_micro_batches
                               ? flags.micro_batches
                               : default_micro_batches(size("pp"), flags.batch,
                                                       size("dp") * size("fsdp") * size("ep")),
          .schedule = flags.parallel.schedule,
          .pipeline = {flags.parallel.regather}};
}

}  // namespace

models::DecoderConfig config_for(const TrainFlags& flags,
                                 const std::optional<models::ModelFolder>& folder) {
  models::DecoderConfig config = folder ? folder->config : flags.llama();
  config.dropout = flags.dropout;
  if (flags.balance_loss >= 0) config.experts.balance_loss = flags.balance_loss;
  config.experts.z_loss = flags.z_loss;
  flags.parallel.apply_to(config);
  return config;
}

void adapt(const models::Decoder& model, const TrainFlags& flags) {
  if (flags.lora > 0) {
    nn::add_lora(model, {adapted_layers(flags.lora_layers, model.config()), flags.lora,
                         flags.lora_alpha > 0 ? std::optional(flags.lora_alpha) : std::nullopt});
  }
  if (flags.int8) nn::quantize(model);
}

Learner::Learner(const TrainFlags& flags, const std::optional<models::ModelFolder>& folder,
                 const DeviceMesh& mesh, const std::optional<search::Plan>& plan)
    : model(config_for(flags, folder)) {
  adapt(model, flags);
  models::shard(model, mesh,
                {.sequence_parallel = flags.sequence_parallel,
                 .bfloat16 = flags.bfloat16,
                 .shard_optimizer = flags.parallel.shard_optimizer,
                 .stages_per_rank = static_cast<int>(flags.parallel.stages_per_rank),
                 .length = flags.length,
                 .searched = plan});
  manual_seed(flags.seed);
  folder ? void(folder->load_weights(model)) : nn::initialize(model, mesh);
  if (!flags.int8) trainer.emplace(model, trainer_options(flags, mesh));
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
