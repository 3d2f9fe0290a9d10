#pragma once

#include <cstdint>

namespace tessera::nn {

/// A factor for `Optimizer::step` that rises linearly to 1 and then falls along half a cosine.
struct WarmupCosine {
  /// The step at which it has reached 1.
  int64_t warmup = 0;
  /// The step at which it has fallen to `floor`, where it stays.
  int64_t steps = 0;
  double floor = 0;

  /// Steps count from 1.
  double operator()(int64_t step) const;
};

}  // namespace tessera::nn
