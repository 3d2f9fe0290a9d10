#pragma once

#include <string>
#include <vector>

#include "tessera/nn/module.h"

namespace tessera::nn {

struct FullyShardOptions {
  /// Patterns of the modules whose parameters are gathered together, such as "layers.*". Every
  /// other layer is a unit of its own.
  std::vector<std::string> units = {};
};

/// Cuts dim 0 of every parameter of `module`, or of each expert, along `mesh`, which is one dim of
/// its root; along the other dims they stay as a plan has placed them, or replicated. Call it after
/// `parallelize`, and before the parameters have values. Cut the batch along `mesh` too.
///
/// A unit is gathered when one of its parameters is used, and the next one travels meanwhile. It is
/// freed when another is used and gathered again for backward, where its gradients are
/// reduce-scattered together.
void fully_shard(const Module& module, const DeviceMesh& mesh,
                 const FullyShardOptions& options = {});

/// Spreads the stored weights, and so the optimizer's state and work, over the replicas along
/// `mesh`, which is one or more dims of its root. The weights to compute with stay whole there:
/// they are gathered once after each step, by `units`, and gradients are reduce-scattered in place
/// of an all-reduce. Call it after `parallelize` and any `fully_shard` along another dim.
void shard_optimizer(const Module& module, const DeviceMesh& mesh,
                     const FullyShardOptions& options = {});

}  // namespace tessera::nn
