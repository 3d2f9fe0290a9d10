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
/// those must call it, and it makes one collective of one number among them. On a rank that is in
/// none of them it is an error, as reading any value is.
double clip_grad_norm_(const std::vector<DTensor>& parameters, double max_norm,
                       const ClipOptions& options = {});

/// The same, but the host does not wait for a GPU: the norm is a float64 without dims, on the
/// parameters' device.
Tensor clip_grad_norm_async_(const std::vector<DTensor>& parameters, double max_norm,
                             const ClipOptions& options = {});

}  // namespace tessera::nn
