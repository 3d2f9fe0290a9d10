#pragma once

#include <string>
#include <vector>

#include "tessera/inspect/dry_run.h"
#include "tessera/nn/module.h"

namespace tessera::nn {

/// For each stage, in the order of the forward pass: patterns of its modules, such as "layers.3".
using StagePlan = std::vector<std::vector<std::string>>;

struct StageOptions {
  /// Each stage's position along the mesh dim. By default they go round: 0, 1, ..., 0, 1, ...
  std::vector<int> ranks = {};
};

/// Puts each stage's parameters on `root.at(name, i)`, where `mesh` is the dim `name` of its root.
/// Call it after `parallelize` and `fully_shard`, and before the parameters have values. Every
/// parameter must be in a stage. One that is in several, as a tied weight may be, has a replica on
/// each, and its gradient is their sum.
///
/// The model's code stays as it is. An op runs on the latest stage among its operands, and the
/// others are brought there; tensors on the root are at hand on every stage. A `Layer` brings its
/// input to its own stage first.
void place_stages(const Module& module, const DeviceMesh& mesh, const StagePlan& plan,
                  const StageOptions& options = {});

/// The plan for so many `stages` whose slowest takes least. `parts` are patterns of the modules
/// that it deals out, in the order of the forward pass, and `report` is of a step of the model
/// without stages. Time outside of any module, such as the loss, counts for the last part.
StagePlan balance_stages(const Module& module, const std::vector<std::string>& parts, int stages,
                         const DryRunReport& report);

}  // namespace tessera::nn
