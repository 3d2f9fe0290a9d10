#pragma once

#include <vector>

#include "tessera/dtensor/dtensor.h"

namespace tessera::nn {

struct ClipOptions {
  /// Above 0, or infinity.
  double ord = 2;
};

/// Scales the gradients of `parameters` so that together they have a norm of at most `max_norm`,
/// and returns the norm that they had. The parameters may be on different meshes: all ranks of
/// those must call it, and it makes one collective of one number among them.
double clip_grad_norm_(const std::vector<DTensor>& parameters, double max_norm,
                       const ClipOptions& options = {});

}  // namespace tessera::nn
