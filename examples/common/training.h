#pragma once

#include <functional>

#include "tessera/context_parallel/batch.h"
#include "tessera/nn/adamw.h"

#include "examples/common/shardable_model.h"

namespace tessera::examples {

struct StepOptions {
  double lr = 1e-3;
  /// The most that the gradients' norm may be; zero for no limit.
  double clip = 0;
  bool sequence_parallel = false;
  bool bfloat16 = false;
};

/// A model in training. The mesh dims "dp" and "fsdp" cut its batch, "cp" its sequence, and "tp"
/// and "fsdp" its weights. Any of them may be absent.
class Training {
 public:
  /// Places the model, and calls `fill` to give it its weights.
  Training(const ShardableModel& model, const DeviceMesh& mesh, const StepOptions& options,
           const std::function<void()>& fill);
  /// With random weights.
  Training(const ShardableModel& model, const DeviceMesh& mesh, const StepOptions& options,
           uint64_t seed);

  /// One step on a batch with labels, of which every rank passes the same. Returns the loss before
  /// it.
  double step(const Batch& batch, double lr_factor = 1) {
    return step_to_loss(batch, lr_factor).item<double>();
  }
  /// The same without reading the loss.
  DTensor step_to_loss(const Batch& batch, double lr_factor = 1);

  nn::Optimizer& optimizer() { return optimizer_; }

 private:
  const LanguageModel& model_;
  DeviceMesh mesh_;
  double clip_;
  bool has_dropout_;
  std::vector<DTensor> parameters_;
  nn::AdamW optimizer_;
};

/// Reads `--mesh`.
std::vector<MeshDim> parse_training_mesh(const std::string& text);

/// Rows of tokens, [batch, length + 1], as inputs and the labels that follow them.
Batch next_token_batch(const Tensor& rows);

}  // namespace tessera::examples
