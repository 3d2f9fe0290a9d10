#include "examples/common/training.h"

#include <algorithm>

#include "tessera/autograd/backward.h"
#include "tessera/base/error.h"
#include "tessera/nn/clipping.h"
#include "tessera/nn/fully_shard.h"
#include "tessera/nn/mixed_precision.h"
#include "tessera/ops/ops.h"

namespace tessera::examples {
namespace {

bool has_dim(const DeviceMesh& mesh, const std::string& name) {
  return std::ranges::count(mesh.names(), name) > 0;
}

std::vector<DTensor> shard_and_fill(const ShardableModel& shardable, const DeviceMesh& mesh,
                                    const StepOptions& options, const std::function<void()>& fill) {
  const LanguageModel& model = *shardable.model;
  if (has_dim(mesh, "tp")) nn::parallelize(model, mesh["tp"], shardable.plan);
  if (has_dim(mesh, "tp") && options.sequence_parallel) {
    nn::parallelize(model, mesh["tp"], shardable.sequence_plan);
  }
  if (has_dim(mesh, "fsdp")) nn::fully_shard(model, mesh["fsdp"], {.units = {shardable.blocks}});
  if (options.bfloat16) nn::mixed_precision(model);
  fill();
  return model.parameters();
}

}  // namespace

Training::Training(const ShardableModel& model, const DeviceMesh& mesh, const StepOptions& options,
                   const std::function<void()>& fill)
    : model_(*model.model),
      mesh_(mesh),
      clip_(options.clip),
      has_dropout_(model.has_dropout),
      parameters_(shard_and_fill(model, mesh, options, fill)),
      optimizer_(parameters_, {.lr = options.lr}) {}

Training::Training(const ShardableModel& model, const DeviceMesh& mesh, const StepOptions& options,
                   uint64_t seed)
    : Training(model, mesh, options, [&] {
        manual_seed(seed);
        nn::initialize(*model.model, mesh);
      }) {}

DTensor Training::step_to_loss(const Batch& batch, double lr_factor) {
  PlaceBatchOptions cuts{.sequence_dim = has_dim(mesh_, "cp") ? "cp" : ""};
  for (const char* name : {"dp", "fsdp"}) {
    if (has_dim(mesh_, name)) cuts.batch_dims.emplace_back(name);
  }
  const PlacedBatch placed = place_batch(batch, mesh_, cuts);
  Packing packing;
  if (batch.documents.defined()) {
    // Else every layer's attention would gather them along the sequence.
    Placements whole_rows = placed.documents.placements();
    if (has_dim(mesh_, "cp")) whole_rows[mesh_.dim("cp")] = Replicate();
    packing = {placed.positions, placed.documents.redistribute(whole_rows)};
  }
  std::optional<SynchronizedDraws> draws;
  if (has_dropout_) draws.emplace(mesh_);
  const DTensor loss =
      cross_entropy(flatten(to(model_(placed.tokens, nullptr, packing), DType::float32), 0, 1),
                    flatten(placed.labels));
  backward(loss);
  if (clip_ > 0) nn::clip_grad_norm_async_(parameters_, clip_);
  optimizer_.step(lr_factor);
  optimizer_.zero_grad();
  return loss.detach();
}

std::vector<MeshDim> parse_training_mesh(const std::string& text) {
  std::vector<MeshDim> dims = parse_mesh_dims(text);
  for (const MeshDim& dim : dims) {
    if (dim.name == "dp" || dim.name == "fsdp" || dim.name == "cp" || dim.name == "tp") continue;
    throw Error("--mesh: there is no dim \"" + dim.name + "\"; use dp, fsdp, cp and tp");
  }
  return dims;
}

Batch next_token_batch(const Tensor& rows) {
  const int64_t length = rows.size(1) - 1;
  return {.tokens = rows.narrow(1, 0, length), .labels = rows.narrow(1, 1, length)};
}

}  // namespace tessera::examples
