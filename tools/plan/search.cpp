#include "tools/plan/search.h"

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <thread>

#include <fmt/core.h>
#include <unistd.h>

#include "tessera/base/rank_context.h"
#include "tessera/search/detail/preference.h"

namespace tessera::tools {
namespace {

/// In float32: the weight, its gradient and two moments.
constexpr int64_t kBytesPerWeight = 16;
/// Under a sharded optimizer, what stays whole: a weight in a half type, and its gradient.
constexpr int64_t kWholeBytesPerWeight = 6;
constexpr int64_t kLeastTokensPerRank = 1024;
/// Smaller micro-batches than this, on a rank, leave products below their speed.
constexpr int64_t kTokensPerMicroBatch = 2048;
constexpr int64_t kMostMicroBatchesPerRank = 32;

std::vector<int64_t> divisors(int64_t value) {
  std::vector<int64_t> all;
  for (int64_t divisor = 1; divisor <= value; ++divisor) {
    if (value % divisor == 0) all.push_back(divisor);
  }
  return all;
}

/// Less sharding moves less, but needs more memory: a few of the least sizes, and the most. In a
/// pipeline the weights stay gathered, so a sharded optimizer does all that `fsdp` would.
void add_meshes(const PlannedJob& job, Candidate mesh, int64_t replicas, int64_t weights,
                std::vector<Candidate>& all) {
  const int64_t share = weights / (mesh.tp * mesh.pp);
  const auto may_fit = [&](int64_t count, int64_t bytes) {
    return count <= job.hardware.memory_bytes / bytes;
  };
  int kept = 0;
  for (const int64_t fsdp : divisors(replicas)) {
    const bool is_whole = fsdp == 1 && may_fit(share, kWholeBytesPerWeight);
    const bool is_sharded =
        fsdp == replicas || (may_fit(share / fsdp, kBytesPerWeight) && kept++ < 4);
    if (!is_whole && (mesh.pp > 1 || !is_sharded)) continue;
    mesh.dp = replicas / fsdp;
    mesh.fsdp = fsdp;
    all.push_back(mesh);
  }
}

/// `tp` stays within a host and the key heads, `cp` leaves a rank 1,024 tokens of a row, each rank
/// along `pp` has a block and along `ep` an expert, and each replica a row for every micro-batch.
std::vector<Candidate> sensible_meshes(const PlannedJob& job, const Constraints& given) {
  std::vector<Candidate> all;
  std::map<int64_t, int64_t> weights_by_ep;
  for (const int64_t ep : divisors(job.ranks)) {
    if (ep > 1 && ep > job.config.experts.count) break;
    weights_by_ep[ep] = count_weights(job.config, ep);
  }
  for (const int64_t tp : divisors(job.ranks)) {
    if (tp > job.config.kv_heads || job.hardware.ranks_per_host % tp != 0) continue;
    for (const int64_t cp : divisors(job.ranks / tp)) {
      if (cp > 1 && job.length / cp < kLeastTokensPerRank) continue;
      for (const int64_t pp : divisors(job.ranks / tp / cp)) {
        const int64_t replicas = job.ranks / tp / cp / pp;
        const int64_t least_stages = pp > 1 ? pp * given.flags.stages_per_rank : 1;
        const int64_t least_rows = replicas * (given.micro_batches > 0 ? given.micro_batches : pp);
        if (least_stages > job.config.layers || least_rows > job.batch) continue;
        Candidate mesh{.pp = pp, .cp = cp, .tp = tp, .flags = given.flags};
        if (pp == 1) {
          mesh.flags.schedule = ParallelFlags().schedule;
          mesh.flags.stages_per_rank = 1;
        }
        for (const auto& [ep, weights] : weights_by_ep) {
          mesh.ep = ep;
          if (replicas % ep == 0) add_meshes(job, mesh, replicas / ep, weights, all);
        }
      }
    }
  }
  return all;
}

/// Tries ways to use one mesh, the quicker ones first, until one fits.
class MeshSearch {
 public:
  MeshSearch(const PlannedJob& job, const Estimator& estimator, const Constraints& given)
      : job_(job), estimator_(estimator), given_(given) {}

  Outcome best_for(Candidate candidate) {
    const int64_t rows = job_.batch / candidate.replicas();
    candidate.flags.shard_optimizer |=
        candidate.fsdp == 1 && candidate.replicas() * candidate.cp > 1;
    candidate.micro_batches = given_.micro_batches > 0 ? given_.micro_batches
                              : candidate.pp > 1       ? micro_batches_of_pipeline(candidate, rows)
                                                       : 1;
    if (candidate.pp == 1) {
      candidate.flags.schedule = "1f1b";
      candidate.flags.stages_per_rank = 1;
      candidate.flags.regather.reset();
    }
    // Under full sharding, more micro-batches gather more, so recomputing may be quicker.
    const bool fitted = try_dividing(candidate, rows);
    const bool is_gathered_again =
        candidate.fsdp > 1 && best_.candidate.micro_batches > candidate.micro_batches;
    if (!candidate.flags.recompute && (!fitted || is_gathered_again)) {
      candidate.flags.recompute = true;
      try_dividing(candidate, rows);
    }
    return best_;
  }

 private:
  /// The largest micro-batches, of a number that divides the rows, that are enough and not too
  /// many.
  int64_t micro_batches_of_pipeline(const Candidate& candidate, int64_t rows) const {
    const int64_t worthwhile = rows * job_.length / candidate.cp / kTokensPerMicroBatch;
    const int64_t wanted =
        std::clamp(worthwhile, 4 * candidate.pp, kMostMicroBatchesPerRank * candidate.pp);
    return least_divisor_from(wanted, rows);
  }

  static int64_t least_divisor_from(int64_t least, int64_t rows) {
    while (least < rows && rows % least != 0) ++least;
    return std::min(least, rows);
  }

  bool fits(const Estimate& estimate) const {
    return estimate.peak_bytes() <= job_.hardware.memory_bytes;
  }

  /// Raises the number of micro-batches by as much as the activations are too large.
  bool try_dividing(Candidate candidate, int64_t rows) {
    while (true) {
      const Estimate smallest = try_schedules(candidate);
      if (fits(smallest)) return true;
      const Estimate::Rank& fullest = smallest.fullest();
      const int64_t room = job_.hardware.memory_bytes - fullest.fixed_bytes;
      if (given_.micro_batches > 0 || candidate.micro_batches >= rows) return false;
      const int64_t factor =
          room > 0 ? detail::ceil_div(fullest.peak_bytes - fullest.fixed_bytes, room) : rows;
      candidate.micro_batches = least_divisor_from(
          std::min(candidate.micro_batches * std::max<int64_t>(factor, 2), rows), rows);
    }
  }

  /// Returns the estimate that needs least memory.
  Estimate try_schedules(Candidate candidate) {
    const StepSample sample(job_, candidate);
    Estimate smallest = consider(candidate, sample);
    if (candidate.pp == 1 || !fits(smallest)) return smallest;
    for (const Candidate& other : with_other_schedules(job_, candidate, given_))
      consider(other, sample);
    return smallest;
  }

  Estimate consider(const Candidate& candidate, const StepSample& sample) {
    Estimate estimate = estimator_.estimate(candidate, sample);
    if (best_.estimate.ranks.empty() || is_better(job_, estimate, best_.estimate))
      best_ = {candidate, estimate};
    return estimate;
  }

  const PlannedJob& job_;
  const Estimator& estimator_;
  const Constraints& given_;
  Outcome best_;
};

}  // namespace

std::vector<Candidate> with_other_schedules(const PlannedJob& job, Candidate candidate,
                                            const Constraints& given) {
  std::vector<Candidate> all;
  for (int64_t stages = 1; stages <= 8 && stages * candidate.pp <= job.config.layers; stages *= 2) {
    for (const char* schedule : {stages == 1 ? "1f1b" : "interleaved", "zero-bubble"}) {
      if (!given.fixes_schedule) candidate.flags.schedule = schedule;
      if (!given.fixes_stages_per_rank) candidate.flags.stages_per_rank = stages;
      all.push_back(candidate);
    }
  }
  return all;
}

bool is_better(const PlannedJob& job, const Estimate& a, const Estimate& b) {
  const auto order = [&](const Estimate& some) {
    return detail::preference(some.seconds, some.peak_bytes(),
                              static_cast<double>(job.hardware.memory_bytes));
  };
  return order(a) < order(b);
}

std::vector<Outcome> search_meshes(const PlannedJob& job, const Constraints& given) {
  const std::vector<Candidate> meshes = sensible_meshes(job, given);
  const Estimator estimator(job);
  std::vector<Outcome> outcomes(meshes.size());
  std::atomic<size_t> next = 0;
  std::mutex mutex;
  size_t done = 0;
  std::exception_ptr failure;
  const bool on_terminal = isatty(STDERR_FILENO) != 0;
  const auto work = [&] {
    for (size_t i = next++; i < meshes.size(); i = next++) {
      try {
        outcomes[i] = MeshSearch(job, estimator, given).best_for(meshes[i]);
        const std::lock_guard lock(mutex);
        fmt::print(stderr, "{}[{}/{}] {}{}", on_terminal ? "\r\033[K" : "", ++done, meshes.size(),
                   meshes[i].mesh_text(), on_terminal ? "" : "\n");
      } catch (const std::exception&) {
        const std::lock_guard lock(mutex);
        failure = std::current_exception();
        next = meshes.size();
      }
    }
  };
  std::vector<std::thread> threads(std::min(available_cores(), 8));
  for (std::thread& thread : threads) thread = std::thread(work);
  for (std::thread& thread : threads) thread.join();
  if (on_terminal) fmt::print(stderr, "\r\033[K");
  if (failure) std::rethrow_exception(failure);
  return outcomes;
}

}  // namespace tessera::tools
