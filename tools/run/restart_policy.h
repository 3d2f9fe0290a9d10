#pragma once

#include <set>
#include <string>

#include "tools/run/job_end.h"
#include "tools/run/options.h"

namespace tessera::run {

/// Decides after each failure whether to start the job again, when, and on how many ranks.
class RestartPolicy {
 public:
  struct Decision {
    bool starts_again;
    double pause;
    /// For the user.
    std::string reason;
  };

  explicit RestartPolicy(const Options& options)
      : options_(options), ranks_(options.most_ranks), pause_(options.first_pause) {}

  /// For the next start, or zero without `--ranks`.
  int ranks() const { return ranks_; }
  /// `seconds` is how long that start has run.
  Decision after(const JobEnd& end, double seconds);

 private:
  /// Whether the job may have been refused only for its number of ranks.
  bool may_suit_fewer(const JobEnd& end) const;
  Decision restart(const JobEnd& end, double seconds);

  const Options& options_;
  int ranks_;
  double pause_;
  int restarts_ = 0;
  int64_t furthest_step_ = -1;
  std::set<std::string> places_;
  /// Of the refusal just before, if the last failure was one.
  std::string last_refusal_;
};

}  // namespace tessera::run
