#pragma once

#include <vector>

#include "tessera/dtensor/dtensor.h"

namespace tessera::nn {

struct AdamWOptions {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0.01;
};

/// PyTorch's AdamW. Each rank updates its own shards, in one pass and without communication.
class AdamW {
 public:
  /// `parameters` are leaves that need gradients, with nothing pending.
  explicit AdamW(const std::vector<DTensor>& parameters, const AdamWOptions& options = {});

  /// Updates the parameters that have a gradient.
  void step();
  void zero_grad() const;

  /// May change between steps.
  AdamWOptions options;

 private:
  struct State {
    DTensor parameter;
    /// Shards of the two moments, in float32 or wider.
    Tensor mean;
    Tensor square;
    int64_t steps = 0;
  };

  std::vector<State> states_;
};

}  // namespace tessera::nn
