#pragma once

#include <vector>

#include "tools/plan/estimate.h"

namespace tessera::tools {

/// What the command line has fixed. The search chooses the rest.
struct Constraints {
  ParallelFlags flags;
  /// Zero leaves it open.
  int64_t micro_batches = 0;
  bool fixes_schedule = false;
  bool fixes_stages_per_rank = false;
};

struct Outcome {
  Candidate candidate;
  Estimate estimate;
};

/// For each sensible mesh, the fastest way to use it that fits in memory, or else the smallest.
/// It shows its progress on the standard error.
std::vector<Outcome> search_meshes(const PlannedJob& job, const Constraints& given);

/// `candidate` with each schedule and number of stages for a rank that `given` leaves open.
std::vector<Candidate> with_other_schedules(const PlannedJob& job, Candidate candidate,
                                            const Constraints& given);

/// The faster of two that fit, the one that fits, or the smaller.
bool is_better(const PlannedJob& job, const Estimate& a, const Estimate& b);

}  // namespace tessera::tools
