#pragma once

#include "tessera/nn/adamw.h"

#include "examples/models/llama.h"

namespace tessera::examples {

/// A Llama in training: its batch is cut along the mesh dim "dp", its sequence along "cp" and its
/// weights along "tp".
class Training {
 public:
  Training(const LlamaConfig& config, const DeviceMesh& mesh, uint64_t seed, double lr);

  /// One step on rows of tokens, [batch, length + 1], of which every rank passes the same. Returns
  /// the loss before it.
  double step(const Tensor& rows);

  void set_learning_rate(double lr) { optimizer_.options().lr = lr; }
  const Llama& model() const { return model_; }

 private:
  DeviceMesh mesh_;
  Llama model_;
  nn::AdamW optimizer_;
};

}  // namespace tessera::examples
