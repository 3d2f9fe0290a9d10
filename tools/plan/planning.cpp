#include "tools/plan/planning.h"

#include <algorithm>
#include <filesystem>

#include <fmt/core.h>

#include "tessera/base/error.h"
#include "tessera/models/plans.h"
#include "tessera/models/training.h"

#include "tools/common/training_mesh.h"

namespace tessera::tools {
namespace {

/// In float32: the weight, its gradient and two moments.
constexpr int64_t kBytesPerWeight = 16;
constexpr int64_t kLeastTokensPerRank = 1024;

std::vector<int64_t> divisors(int64_t value) {
  std::vector<int64_t> all;
  for (int64_t divisor = 1; divisor <= value; ++divisor) {
    if (value % divisor == 0) all.push_back(divisor);
  }
  return all;
}

models::DecoderConfig read_sizes(const std::string& path) {
  std::error_code ignored;
  return models::read_config(
      std::filesystem::is_directory(path, ignored) ? path + "/config.json" : path,
      {.sizes_only = true});
}

int64_t count_weights(const nn::Module& model) {
  int64_t count = 0;
  for (const nn::NamedParameter& named : model.distinct_parameters())
    count += numel(named.parameter.shape());
  return count;
}

}  // namespace

std::string Candidate::mesh_text() const {
  std::string text;
  for (const auto& [name, size] : {std::pair{"dp", dp}, {"fsdp", fsdp}, {"cp", cp}, {"tp", tp}}) {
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
  weights = count_weights(models::Decoder(config));
}

std::vector<Candidate> PlannedJob::sensible_candidates(bool recompute) const {
  std::vector<Candidate> all;
  for (const int64_t tp : divisors(ranks)) {
    if (tp > config.kv_heads || hardware.ranks_per_host % tp != 0) continue;
    for (const int64_t cp : divisors(ranks / tp)) {
      const int64_t rest = ranks / tp / cp;
      if ((cp > 1 && length / cp < kLeastTokensPerRank) || rest > batch) continue;
      // Less sharding moves less, but needs more memory: a few of the least, and the most.
      int kept = 0;
      for (const int64_t fsdp : divisors(rest)) {
        const bool may_fit = weights / (tp * fsdp) <= hardware.memory_bytes / kBytesPerWeight;
        if ((may_fit && kept++ < 4) || fsdp == rest) {
          all.push_back({rest / fsdp, fsdp, cp, tp, recompute});
        }
      }
    }
  }
  if (all.empty()) {
    throw Error(
        fmt::format("{} rows of {} tokens cannot keep {} ranks busy; raise --batch or "
                    "--length, or name a --mesh",
                    batch, length, ranks));
  }
  return all;
}

Candidate PlannedJob::parse_candidate(const std::string& mesh, bool recompute) const {
  Candidate candidate{.recompute = recompute};
  const auto read = [&](World& world) {
    const DeviceMesh made(world, parse_training_mesh(mesh));
    const std::vector<std::string>& names = made.names();
    const auto size = [&](const char* name) {
      return std::ranges::count(names, name) > 0 ? made.size(name) : 1;
    };
    candidate = {size("dp"), size("fsdp"), size("cp"), size("tp"), recompute};
  };
  tessera::dry_run(static_cast<int>(ranks), read);
  return candidate;
}

std::string PlannedJob::flags_for(const Candidate& candidate) const {
  return fmt::format("--mesh {}{}{}{}", candidate.mesh_text(),
                     candidate.tp > 1 ? " --sequence-parallel" : "",
                     candidate.recompute ? " --recompute" : "", bfloat16 ? " --bfloat16" : "");
}

DryRunReport PlannedJob::dry_run(const Candidate& candidate) const {
  const auto program = [&](World& world) {
    const DeviceMesh mesh(world, parse_mesh_dims(candidate.mesh_text()));
    models::DecoderConfig tried = config;
    tried.recompute = candidate.recompute;
    const models::Decoder model(tried);
    models::shard(model, mesh, {.sequence_parallel = true, .bfloat16 = bfloat16});
    nn::initialize(model, mesh);
    models::Trainer trainer(model, {.clip = 1});
    // The whole batch would lie on the host, so here it takes no memory.
    const Tensor rows = Tensor::empty({}, DType::int64, Device::meta).expand({batch, length + 1});
    trainer.step(models::next_token_batch(rows));
  };
  return tessera::dry_run(static_cast<int>(ranks), program, {.hardware = hardware});
}

}  // namespace tessera::tools
