#pragma once

#include "tessera/models/decoder.h"
#include "tessera/nn/parallelize.h"
#include "tessera/pipeline/stages.h"
#include "tessera/search/plan.h"

namespace tessera::models {

/// Cuts by whole heads, which keeps attention local on any number of ranks. So a block needs two
/// all-reduces forward and two backward.
nn::Plan tensor_parallel_plan(const DecoderConfig& config);

/// On top of that plan: between the projections each rank has a part of the sequence, so a block
/// makes two all-gathers and two reduce-scatters forward in place of its all-reduces.
nn::Plan sequence_parallel_plan(const DecoderConfig& config);

/// Deals out the experts of every layer that has some.
nn::Plan expert_parallel_plan(const DecoderConfig& config);

/// The patterns of the linear layers inside the blocks.
std::vector<std::string> projection_patterns(const DecoderConfig& config);

struct StagePlanOptions {
  /// Of a row; by default the context, up to 4096.
  int64_t length = 0;
  bool bfloat16 = false;
  Hardware hardware = load_hardware("h100");
};

/// Deals the embedding, the blocks and the head out to so many `stages`, by their times in a dry
/// run.
nn::StagePlan stage_plan(const DecoderConfig& config, int stages,
                         const StagePlanOptions& options = {});

struct ShardOptions {
  bool sequence_parallel = false;
  /// Computes in bfloat16, with float32 weights and gradients.
  bool bfloat16 = false;
  /// Spreads the optimizer over "dp", "ep" and "cp", as `nn::shard_optimizer` does.
  bool shard_optimizer = false;
  /// Along "pp": how many stages each rank has, and the length of row that they are balanced for.
  int stages_per_rank = 1;
  int64_t length = 0;
  /// If there is one, it takes the place of the balanced plan.
  nn::StagePlan stages = {};
  /// If there is one, it takes the place of all plans but that of the stages.
  std::optional<search::Plan> searched = {};
};

/// Places a model that has no weights yet. The mesh dims "tp" and "ep" cut them by the plans above,
/// "fsdp" shards them fully, a block at a time, and "pp" holds the stages of a pipeline. Any may be
/// absent, and other dims hold replicas.
void shard(const Decoder& model, const DeviceMesh& mesh, const ShardOptions& options = {});

}  // namespace tessera::models
