#pragma once

#include <string>
#include <vector>

#include "tessera/context_parallel/batch.h"
#include "tessera/inspect/dry_run.h"
#include "tessera/models/config.h"
#include "tessera/search/plan.h"

#include "tools/common/parallel_flags.h"

namespace tessera::tools {

/// A way to train, on a mesh of these dims in this order. With `tp`, the sequence is cut along it
/// too.
struct Candidate {
  int64_t pp = 1;
  int64_t dp = 1;
  int64_t fsdp = 1;
  int64_t ep = 1;
  int64_t cp = 1;
  int64_t tp = 1;
  int64_t micro_batches = 1;
  ParallelFlags flags = {};
  /// If there is one, its mesh takes the place of all dims but `pp`, and `dp` counts its ranks.
  std::optional<search::Plan> searched = {};

  int64_t replicas() const { return dp * fsdp * ep; }
  int stages() const { return static_cast<int>(pp > 1 ? pp * flags.stages_per_rank : 1); }
  /// As `--mesh` takes it.
  std::string mesh_text() const;
};

/// Of a parameter, on the fullest of `ep` ranks.
int64_t weights_on_a_rank(Shape shape, const nn::ParameterRole& role, int64_t ep);
/// The same for all of a model.
int64_t count_weights(const models::DecoderConfig& config, int64_t ep = 1);

/// A model to train on a cluster.
struct PlannedJob {
  /// A `batch` or `length` of zero takes the default.
  PlannedJob(const std::string& path, Hardware hardware, int64_t ranks, int64_t batch,
             int64_t length, bool bfloat16);

  /// With zero `micro_batches`, it has as many as tessera-train would take.
  Candidate parse_candidate(const std::string& mesh, int64_t micro_batches,
                            const ParallelFlags& flags) const;
  /// For tessera-train.
  std::string flags_for(const Candidate& candidate) const;

  /// Whether a step counts the experts' loads in a forward pass of its own.
  bool counts_loads_first(const Candidate& candidate) const;

  /// The whole batch would lie on the host, so this one takes no memory.
  Batch batch_without_values() const;

  /// Makes the model and takes one step, in the world of a dry run.
  void train(World& world, const Candidate& candidate) const;

  models::DecoderConfig config;
  Hardware hardware;
  int64_t ranks;
  int64_t batch;
  int64_t length;
  bool bfloat16;
  int64_t weights = 0;
};

}  // namespace tessera::tools
