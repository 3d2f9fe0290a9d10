#include "tessera/models/plans.h"

#include "tessera/models/detail/family.h"
#include "tessera/models/detail/mesh_dims.h"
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

}  // namespace

nn::Plan tensor_parallel_plan(const DecoderConfig& config) {
  const detail::Family& family = detail::family_of(config.model_type);
  const detail::BlockNames& names = family.block;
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
      });
}

nn::Plan sequence_parallel_plan(const DecoderConfig& config) {
  const detail::Family& family = detail::family_of(config.model_type);
  const detail::BlockNames& names = family.block;
  return with_block_entries({entry(family.embedding, nn::Output{Shard(1)}),
                             entry(family.final_norm, nn::SequenceParallel{})},
                            family,
                            {
                                entry(names.attention_norm, nn::SequenceParallel{}),
                                entry(names.o, nn::Output{Shard(1)}),
                                entry(names.mlp_norm, nn::SequenceParallel{}),
                                entry(names.down, nn::Output{Shard(1)}),
                            });
}

std::vector<std::string> projection_patterns(const DecoderConfig& config) {
  const detail::Family& family = detail::family_of(config.model_type);
  const detail::BlockNames& n = family.block;
  std::vector<std::string> patterns;
  for (const std::string_view name : {n.q, n.k, n.v, n.qkv, n.o, n.gate, n.up, n.gate_up, n.down}) {
    if (!name.empty()) patterns.push_back(family.in_blocks(name));
  }
  return patterns;
}

void shard(const Decoder& model, const DeviceMesh& mesh, const ShardOptions& options) {
  const DecoderConfig& config = model.config();
  if (detail::has_dim(mesh, "tp")) {
    nn::parallelize(model, mesh["tp"], tensor_parallel_plan(config));
    if (options.sequence_parallel)
      nn::parallelize(model, mesh["tp"], sequence_parallel_plan(config));
  }
  if (detail::has_dim(mesh, "fsdp")) {
    nn::fully_shard(model, mesh["fsdp"],
                    {.units = {detail::family_of(config.model_type).in_blocks("")}});
  }
  if (options.bfloat16) nn::mixed_precision(model);
  for (const nn::NamedParameter& named : model.named_parameters())
    named.parameter.place_by_default(mesh);
}

}  // namespace tessera::models
