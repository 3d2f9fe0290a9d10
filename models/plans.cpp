#include "tessera/models/plans.h"

#include "tessera/base/detail/format.h"
#include "tessera/mesh/detail/mesh_dims.h"
#include "tessera/models/detail/blank_batch.h"
#include "tessera/models/detail/family.h"
#include "tessera/models/training.h"
#include "tessera/nn/fully_shard.h"
#include "tessera/nn/mixed_precision.h"

namespace tessera::models {
namespace {

/// `plan` with the entries of `for_blocks`, which name parts of a block, where the family has
/// those.
nn::Plan with_block_entries(nn::Plan plan, const detail::Family& family,
                            const nn::Plan& for_blocks) {
  for (const nn::PlanEntry& entry : for_blocks) {
    if (!entry.pattern.empty()) plan.push_back({family.in_blocks(entry.pattern), entry.style});
  }
  return plan;
}

nn::PlanEntry entry(std::string_view name, decltype(nn::PlanEntry::style) style) {
  return {std::string(name), std::move(style)};
}

/// The family's names for the parts that some block of this model has.
struct PresentNames : detail::BlockNames {
  explicit PresentNames(const DecoderConfig& config)
      : BlockNames(detail::family_of(config.model_type).block) {
    const int64_t sparse = detail::layers_with_experts(config);
    if (sparse == config.layers) gate = up = gate_up = down = {};
    if (sparse == 0) mixture = {};
    if (sparse == 0 || config.experts.shared_hidden == 0) return;
    shared_gate = detail::text("{}.shared_expert.gate_proj", mixture);
    shared_up = detail::text("{}.shared_expert.up_proj", mixture);
    shared_down = detail::text("{}.shared_expert.down_proj", mixture);
  }

  std::string shared_gate;
  std::string shared_up;
  std::string shared_down;
};

void place_by_names(const Decoder& model, const DeviceMesh& mesh, const ShardOptions& options) {
  const DecoderConfig& config = model.config();
  if (detail::has_dim(mesh, "ep")) nn::parallelize(model, mesh["ep"], expert_parallel_plan(config));
  if (detail::has_dim(mesh, "tp")) {
    nn::parallelize(model, mesh["tp"], tensor_parallel_plan(config));
    if (options.sequence_parallel)
      nn::parallelize(model, mesh["tp"], sequence_parallel_plan(config));
  }
  const nn::FullyShardOptions by_block{
      .units = {detail::family_of(config.model_type).in_blocks("")}};
  if (detail::has_dim(mesh, "fsdp")) nn::fully_shard(model, mesh["fsdp"], by_block);
  std::vector<std::string> replicas = {"dp", "ep", "cp"};
  std::erase_if(replicas, [&](const std::string& name) { return !detail::has_dim(mesh, name); });
  if (options.shard_optimizer && !replicas.empty())
    nn::shard_optimizer(model, mesh.slice(replicas), by_block);
}

void place_on_stages(const Decoder& model, const DeviceMesh& mesh, const ShardOptions& options) {
  const int64_t stages = mesh.size("pp") * options.stages_per_rank;
  if (options.stages_per_rank < 1 || stages > nn::kMaxPipelineForwards) {
    detail::fail("shard: {} stages for each of {} ranks; give 1 or more, and at most {} in all",
                 options.stages_per_rank, mesh.size("pp"), nn::kMaxPipelineForwards);
  }
  if (!options.stages.empty()) return nn::place_stages(model, mesh["pp"], options.stages);
  if (stages == 1) return;
  const Hardware hardware = detail::hardware_setting().value_or(
      load_hardware(mesh.device() == Device::cpu ? "cpu" : "h100"));
  nn::place_stages(model, mesh["pp"],
                   stage_plan(model.config(), static_cast<int>(stages),
                              {options.length, options.bfloat16, hardware}));
}

}  // namespace

nn::Plan tensor_parallel_plan(const DecoderConfig& config) {
  const detail::Family& family = detail::family_of(config.model_type);
  const PresentNames names(config);
  const int64_t depth = config.depth;
  // A key head goes with the query heads that share it.
  const int64_t group = depth * config.heads / config.kv_heads;
  const int64_t keys = config.kv_heads * depth;
  const Split fused = family.qkv_by_head ? Split::units(3 * depth)
                                         : Split::segments({config.heads * depth, keys, keys},
                                                           {group, depth, depth});
  return with_block_entries(
      {entry(family.embedding, nn::RowWise{}), entry(family.head, nn::ColumnWise{})}, family,
      {
          entry(names.q, nn::ColumnWise{Split::units(group)}),
          entry(names.k, nn::ColumnWise{Split::units(depth)}),
          entry(names.v, nn::ColumnWise{Split::units(depth)}),
          entry(names.qkv, nn::ColumnWise{fused}),
          entry(names.o, nn::RowWise{Split::units(group)}),
          entry(names.gate, nn::ColumnWise{}),
          entry(names.up, nn::ColumnWise{}),
          entry(names.gate_up, nn::ColumnWise{Split::segments({config.hidden, config.hidden})}),
          entry(names.down, nn::RowWise{}),
          entry(names.mixture, nn::ExpertTensorParallel{}),
          entry(names.shared_gate, nn::ColumnWise{}),
          entry(names.shared_up, nn::ColumnWise{}),
          entry(names.shared_down, nn::RowWise{}),
      });
}

nn::Plan sequence_parallel_plan(const DecoderConfig& config) {
  const detail::Family& family = detail::family_of(config.model_type);
  const PresentNames names(config);
  return with_block_entries({entry(family.embedding, nn::Output{Shard(1)}),
                             entry(family.final_norm, nn::SequenceParallel{})},
                            family,
                            {
                                entry(names.attention_norm, nn::SequenceParallel{}),
                                entry(names.o, nn::Output{Shard(1)}),
                                entry(names.mlp_norm, nn::SequenceParallel{}),
                                entry(names.down, nn::Output{Shard(1)}),
                                entry(names.mixture, nn::Output{Shard(1)}),
                            });
}

nn::Plan expert_parallel_plan(const DecoderConfig& config) {
  return with_block_entries({}, detail::family_of(config.model_type),
                            {entry(PresentNames(config).mixture, nn::ExpertParallel{})});
}

std::vector<std::string> projection_patterns(const DecoderConfig& config) {
  const detail::Family& family = detail::family_of(config.model_type);
  const PresentNames n(config);
  std::vector<std::string> patterns;
  for (const std::string_view name :
       std::initializer_list<std::string_view>{n.q, n.k, n.v, n.qkv, n.o, n.gate, n.up, n.gate_up,
                                               n.down, n.shared_gate, n.shared_up, n.shared_down}) {
    if (!name.empty()) patterns.push_back(family.in_blocks(name));
  }
  return patterns;
}

nn::StagePlan stage_plan(const DecoderConfig& config, int stages, const StagePlanOptions& options) {
  const Decoder model(config);
  const int64_t length =
      options.length > 0 ? options.length : std::min<int64_t>(config.context, 4096);
  const auto step = [&](World& world) {
    const Decoder trained(config);
    const DeviceMesh mesh(world, {{"dp", 1}});
    shard(trained, mesh, {.bfloat16 = options.bfloat16});
    nn::initialize(trained, mesh);
    Trainer(trained).step(detail::blank_batch(1, std::min(length, config.context)));
  };
  const detail::Family& family = detail::family_of(config.model_type);
  std::vector<std::string> parts = {std::string(family.embedding), std::string(family.positions),
                                    family.in_blocks(""), std::string(family.final_norm),
                                    std::string(family.head)};
  std::erase(parts, "");
  return nn::balance_stages(model, parts, stages, dry_run(1, step, {.hardware = options.hardware}));
}

void shard(const Decoder& model, const DeviceMesh& mesh, const ShardOptions& options) {
  if (options.searched && (options.sequence_parallel || options.shard_optimizer)) {
    detail::fail(
        "shard: a searched plan decides on sequence_parallel and shard_optimizer; leave them out");
  }
  options.searched ? options.searched->apply(model, mesh) : place_by_names(model, mesh, options);
  if (detail::has_dim(mesh, "pp")) place_on_stages(model, mesh, options);
  if (options.bfloat16) nn::mixed_precision(model);
  for (const nn::NamedParameter& named : model.named_parameters())
    named.parameter.place_by_default(mesh);
}

}  // namespace tessera::models
