#pragma once

#include <map>
#include <mutex>
#include <vector>

#include "tessera/pipeline/stages.h"

#include "tools/plan/step_sample.h"

namespace tessera::tools {

/// Of one step.
struct Estimate {
  /// One for each position along `pp`.
  struct Rank {
    int64_t blocks = 0;
    double computing_seconds = 0;
    int64_t peak_bytes = 0;
    /// What it holds apart from the activations of its forwards.
    int64_t fixed_bytes = 0;
  };

  const Rank& fullest() const;
  int64_t peak_bytes() const { return fullest().peak_bytes; }
  /// The share of the step in which a rank does not compute, on average.
  double waiting_share() const;

  double seconds = 0;
  std::vector<Rank> ranks;
};

/// Puts a sample's segments together as a candidate's stages and schedule have them. Any thread may
/// call it.
class Estimator {
 public:
  explicit Estimator(const PlannedJob& job);

  /// `sample` is of a candidate that differs at most in its schedule and its stages per rank.
  Estimate estimate(const Candidate& candidate, const StepSample& sample) const;

 private:
  /// As tessera-train would balance them.
  const nn::StagePlan& stages_for(const Candidate& candidate) const;
  /// For so many bytes of each rank of a stage to reach the next stage.
  double transfer_seconds(const Candidate& candidate, double bytes) const;

  const PlannedJob& job_;
  /// By module: its weights, with a number for each by which tied ones are told.
  std::map<std::string, std::map<int, nn::NamedParameter>> weights_;
  mutable std::mutex mutex_;
  mutable std::map<std::pair<int, std::string>, nn::StagePlan> plans_;
};

}  // namespace tessera::tools
