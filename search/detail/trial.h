#pragma once

#include <functional>

#include "tessera/inspect/dry_run.h"
#include "tessera/search/find_plan.h"

namespace tessera::detail {

/// What to plan for where nothing is given: the hardware that the engine was told of, or else the
/// device's preset with the hosts of `world`.
Hardware hardware_of(const World& world, Device device);

/// A model's step on one mesh, to be tried in dry runs. Each borrows the parameters, and gives them
/// back as they were.
struct Trial {
  /// Runs `program` in a dry run, with the parameters unplaced and without values. `rank` counts
  /// within the mesh.
  DryRunReport run(const std::function<void(const DeviceMesh&)>& program, int rank = 0) const;

  /// Inside such a program: gives the parameters values, and returns what ends a step.
  std::function<void()> start_training(const DeviceMesh& mesh) const;
  /// The same: forward and backward.
  void take_gradients() const;

  /// So many whole steps under `plan`.
  DryRunReport judge(const search::Plan& plan, int steps, int rank = 0) const;

  const nn::Module& model;
  const search::Step& step;
  const search::Options& options;
  Hardware hardware;
  int world_size;
  std::vector<MeshDim> dims;
  /// Of the mesh.
  std::vector<int> ranks;
  /// Is called again and again while the search goes on.
  std::function<void()> on_progress = [] {};
};

}  // namespace tessera::detail
