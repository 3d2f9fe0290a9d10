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

/// Cuts dim 0 of every parameter of `module` along `mesh`, which is one dim of its root; along the
/// other dims they stay as a plan has placed them, or replicated. Call it after `parallelize`, and
/// before the parameters have values. Cut the batch along `mesh` too.
///
/// A unit is gathered when one of its parameters is used, and the next one travels meanwhile. It is
/// freed when another is used and gathered again for backward, where its gradients are
/// reduce-scattered together.
void fully_shard(const Module& module, const DeviceMesh& mesh,
                 const FullyShardOptions& options = {});

}  // namespace tessera::nn
