#pragma once

#include <functional>
#include <vector>

#include "tessera/dtensor/dtensor.h"

namespace tessera {

/// Runs `function(inputs)` and keeps only the inputs for backward, which runs it again, with the
/// same random numbers, when it needs what the ops inside would have saved. The function must do
/// the same both times, and what it refers to must live and stay unchanged until then:
/// a tensor that was written to in between is an error.
DTensor recompute(const std::function<DTensor(const std::vector<DTensor>&)>& function,
                  const std::vector<DTensor>& inputs);

struct RecomputeOptions {
  /// Keeps the results of matrix products and attention too, so that only cheap ops run again.
  bool cheap_ops_only = false;
};

DTensor recompute(const std::function<DTensor(const std::vector<DTensor>&)>& function,
                  const std::vector<DTensor>& inputs, const RecomputeOptions& options);

}  // namespace tessera
