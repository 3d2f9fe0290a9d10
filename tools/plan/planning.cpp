#include "tools/plan/planning.h"

#include <algorithm>
#include <filesystem>

#include <fmt/core.h>

#include "tessera/base/error.h"
#include "tessera/models/detail/blank_batch.h"
#include "tessera/models/plans.h"
#include "tessera/models/training.h"
#include "tessera/search/detail/plan_data.h"

#include "tools/common/parallel_flags.h"

namespace tessera::tools {
namespace {

models::DecoderConfig read_sizes(const std::string& path) {
  std::error_code ignored;
  return models::read_config(
      std::filesystem::is_directory(path, ignored) ? path + "/config.json" : path,
      {.sizes_only = true});
}

}  // namespace

int64_t weights_on_a_rank(Shape shape, const nn::ParameterRole& role, int64_t ep) {
  if (role.expert_dim) shape[*role.expert_dim] = detail::ceil_div(shape[*role.expert_dim], ep);
  return numel(shape);
}

int64_t count_weights(const models::DecoderConfig& config, int64_t ep) {
  int64_t count = 0;
  for (const nn::NamedParameter& named : models::Decoder(config).distinct_parameters()) {
    count += weights_on_a_rank(named.parameter.shape(), named.role, ep);
  }
  return count;
}

std::string Candidate::mesh_text() const {
  std::string text;
  if (searched)
    return (pp > 1 ? fmt::format("pp={},", pp) : "") + detail::PlanData::of(*searched).mesh_text();
  for (const auto& [name, size] :
       {std::pair{"pp", pp}, {"dp", dp}, {"fsdp", fsdp}, {"ep", ep}, {"cp", cp}, {"tp", tp}}) {
    if (size > 1) text += fmt::format("{}{}={}", text.empty() ? "" : ",", name, size);
  }
  return text.empty() ? "dp=1" : text;
}

PlannedJob::PlannedJob(const std::string& path, Hardware hardware, int64_t ranks, int64_t batch,
                       int64_t length, bool bfloat16)
    : config(read_sizes(path)),
      hardware(std::move(hardware)),
      ranks(ranks),
      batch(batch > 0 ? batch : ranks),
      length(length),
      bfloat16(bfloat16) {
  if (length == 0) this->length = std::min<int64_t>(config.context, 4096);
  if (length > config.context) {
    throw Error(
        fmt::format("--length {} is more than the model's context, {}", length, config.context));
  }
  weights = count_weights(config);
}

Candidate PlannedJob::parse_candidate(const std::string& mesh, int64_t micro_batches,
                                      const ParallelFlags& flags) const {
  Candidate candidate;
  const auto read = [&](World& world) {
    const DeviceMesh made(world, parse_training_mesh(mesh));
    const auto size = [&](const char* name) { return size_along(made, name); };
    candidate = {size("pp"), size("dp"), size("fsdp"), size("ep"), size("cp"),
                 size("tp"), 1,          flags};
  };
  dry_run(static_cast<int>(ranks), read);
  candidate.micro_batches = micro_batches > 0
                                ? std::min(micro_batches, batch)
                                : default_micro_batches(candidate.pp, batch, candidate.replicas());
  return candidate;
}

std::string PlannedJob::flags_for(const Candidate& candidate) const {
  const bool is_divided = candidate.micro_batches > 1 || candidate.pp > 1;
  return fmt::format("--mesh {}{}{}{}{}", candidate.mesh_text(),
                     is_divided ? fmt::format(" --micro-batches {}", candidate.micro_batches) : "",
                     candidate.tp > 1 ? " --sequence-parallel" : "", candidate.flags.text(),
                     bfloat16 ? " --bfloat16" : "");
}

bool PlannedJob::counts_loads_first(const Candidate& candidate) const {
  return config.experts.balance_loss > 0 && candidate.micro_batches > 1;
}

void PlannedJob::train(World& world, const Candidate& candidate) const {
  const DeviceMesh mesh(world, parse_mesh_dims(candidate.mesh_text()));
  models::DecoderConfig tried = config;
  candidate.flags.apply_to(tried);
  const models::Decoder model(tried);
  models::shard(model, mesh,
                {.sequence_parallel = !candidate.searched,
                 .bfloat16 = bfloat16,
                 .shard_optimizer = candidate.flags.shard_optimizer,
                 .stages_per_rank = static_cast<int>(candidate.flags.stages_per_rank),
                 .length = length,
                 .searched = candidate.searched});
  nn::initialize(model, mesh);
  models::Trainer trainer(model, {.clip = 1,
                                  .micro_batches = candidate.micro_batches,
                                  .schedule = candidate.flags.schedule,
                                  .pipeline = {candidate.flags.regather}});
  trainer.step(batch_without_values());
}

Batch PlannedJob::batch_without_values() const { return detail::blank_batch(batch, length); }

}  // namespace tessera::tools
