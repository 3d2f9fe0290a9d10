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

/// A style for the layers whose names fit a pattern, such as "layers.*.mlp.up".
struct PlanEntry {
  std::string pattern;
  std::variant<ColumnWise, RowWise> style;
};
using Plan = std::vector<PlanEntry>;

/// Places the parameters of `module`, which have no values yet, on the root of `mesh`. `mesh` is
/// one dim of that root: the plan cuts along it, and everything else is replicated. A pattern that
/// fits no layer is an error.
void parallelize(const Module& module, const DeviceMesh& mesh, const Plan& plan);

}  // namespace tessera::nn
