#pragma once

#include <functional>
#include <string>
#include <vector>

#include "tessera/search/find_plan.h"

namespace tessera::benchmarks {

/// A plan as a person writes it. The names of the mesh's dims say what each does.
struct HandPlan {
  std::vector<MeshDim> dims;
  bool sequence_parallel = false;
  bool shard_optimizer = false;
  /// The first of every so many blocks is recomputed; 0 for none.
  int64_t recompute_every = 0;
  bool cheap_ops_only = false;
};

/// A model with a training step, for dry runs.
struct PlanJob {
  std::string name;
  /// With the rows of the batch on each.
  std::vector<std::pair<Shape, int64_t>> meshes;
  /// The names that a hand plan may give to mesh dims, from the outermost to the innermost.
  std::vector<std::string> roles;
  bool has_sequence_parallel_plan;
  bool can_recompute_by_hand;
  std::function<void(const DeviceMesh&, const HandPlan&, int64_t rows)> step_by_hand;
  std::function<search::Plan(const DeviceMesh&, int64_t rows, double memory_bytes)> search;
};

/// The language models have `layer_factor` times their layers.
std::vector<PlanJob> plan_jobs(int64_t layer_factor);

}  // namespace tessera::benchmarks
