#pragma once

#include <string>
#include <vector>

#include "tessera/inspect/dry_run.h"
#include "tessera/models/config.h"

namespace tessera::tools {

/// A way to train, on a mesh of these dims in this order. With `tp`, the sequence is cut along it
/// too.
struct Candidate {
  int64_t dp = 1;
  int64_t fsdp = 1;
  int64_t cp = 1;
  int64_t tp = 1;
  bool recompute = false;

  /// As `--mesh` takes it.
  std::string mesh_text() const;
};

/// A model to train on a cluster.
struct PlannedJob {
  /// A `batch` or `length` of zero takes the default.
  PlannedJob(const std::string& path, Hardware hardware, int64_t ranks, int64_t batch,
             int64_t length, bool bfloat16);

  /// At least one. `tp` stays within a host and the key heads, `cp` leaves a rank 1,024 tokens of a
  /// row, every rank has a row, and `fsdp` is among the least that can fit, or takes all.
  std::vector<Candidate> sensible_candidates(bool recompute) const;
  Candidate parse_candidate(const std::string& mesh, bool recompute) const;
  /// For tessera-train.
  std::string flags_for(const Candidate& candidate) const;

  /// One step as rank 0, which has the largest shards. Any thread may call it.
  DryRunReport dry_run(const Candidate& candidate) const;

  models::DecoderConfig config;
  Hardware hardware;
  int64_t ranks;
  int64_t batch;
  int64_t length;
  bool bfloat16;
  int64_t weights = 0;
};

}  // namespace tessera::tools
