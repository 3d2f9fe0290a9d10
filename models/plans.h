#pragma once

#include "tessera/models/decoder.h"
#include "tessera/nn/parallelize.h"

namespace tessera::models {

/// Cuts by whole heads, which keeps attention local on any number of ranks. So a block needs two
/// all-reduces forward and two backward.
nn::Plan tensor_parallel_plan(const DecoderConfig& config);

/// On top of that plan: between the projections each rank has a part of the sequence, so a block
/// makes two all-gathers and two reduce-scatters forward in place of its all-reduces.
nn::Plan sequence_parallel_plan(const DecoderConfig& config);

/// The patterns of the linear layers inside the blocks.
std::vector<std::string> projection_patterns(const DecoderConfig& config);

struct ShardOptions {
  bool sequence_parallel = false;
  /// Computes in bfloat16, with float32 weights and gradients.
  bool bfloat16 = false;
};

/// Places a model that has no weights yet. The mesh dim "tp" cuts them by the plans above, and
/// "fsdp" shards them fully, a block at a time. Either may be absent, and other dims hold replicas.
void shard(const Decoder& model, const DeviceMesh& mesh, const ShardOptions& options = {});

}  // namespace tessera::models
