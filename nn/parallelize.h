#pragma once

#include <string>
#include <variant>
#include <vector>

#include "tessera/nn/module.h"

namespace tessera::nn {

/// Cuts a layer along its output, which then comes out cut.
struct ColumnWise {
  Split split = {};
};

/// Cuts a layer along its input, so that its output is a pending sum.
struct RowWise {
  Split split = {};
};

/// Redistributes what enters or leaves a `Layer` to this placement along the plan's mesh dim. A
/// plain Shard cuts inside the pieces that other mesh dims have left of its dim.
struct Input {
  Placement placement;
};
struct Output {
  Placement placement;
};

/// For a norm before column-wise layers: it works on a part of the sequence, `dim`, and its output
/// is gathered once for all of them. The row-wise layers before it then take `Output{Shard(dim)}`.
struct SequenceParallel {
  int dim = 1;
};

// The next two derive from a style so that a visitor which knows only the others still compiles.

/// Deals out the experts of a `moe::Mixture`. They need not divide, and may be fewer than the
/// ranks. If the same mesh dim cuts the batch, tokens travel to their experts.
struct ExpertParallel : ColumnWise {};

/// Cuts the hidden units of each of its experts, so that its output is a pending sum.
struct ExpertTensorParallel : ColumnWise {};

/// A style for the modules whose names fit a pattern, such as "layers.*.mlp.up".
struct PlanEntry {
  std::string pattern;
  std::variant<ColumnWise, RowWise, Input, Output, SequenceParallel, ExpertParallel,
               ExpertTensorParallel>
      style;
};
using Plan = std::vector<PlanEntry>;

/// Places the parameters of `module`, which have no values yet, on the root of `mesh`. `mesh` is
/// one dim of that root: the plan cuts along it, and everything else is replicated. A pattern that
/// fits no layer is an error.
void parallelize(const Module& module, const DeviceMesh& mesh, const Plan& plan);

}  // namespace tessera::nn
