// A plan is searched for the whole model on the ranks of one stage, with a few micro-batches. The
// estimate of the real schedule then shows how much memory that search may be given.

#include "tools/plan/automatic.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <numeric>

#include <fmt/core.h>

#include "tessera/base/error.h"
#include "tessera/models/plan_search.h"
#include "tessera/nn/mixed_precision.h"
#include "tessera/search/detail/plan_data.h"

namespace tessera::tools {
namespace {

constexpr int64_t kSearchedMicroBatches = 3;
constexpr int kMostSearchesOfPipeline = 3;
/// Beside the search without a pipeline.
constexpr size_t kMostPipelines = 2;

/// Without `dims` it chooses the mesh.
search::Plan plan_for_stage(const PlannedJob& job, const Candidate& candidate,
                            const std::vector<MeshDim>& dims, double memory_bytes) {
  PlannedJob sample = job;
  const int64_t micro_batches = std::min(candidate.micro_batches, kSearchedMicroBatches);
  sample.batch = detail::ceil_div(job.batch, candidate.micro_batches) * micro_batches;
  std::optional<search::Plan> plan;
  const auto find = [&](World& world) {
    const models::Decoder model(job.config);
    if (job.bfloat16) nn::mixed_precision(model);
    const models::TrainerOptions training{.clip = 1, .micro_batches = micro_batches};
    const Batch batch = sample.batch_without_values();
    plan = dims.empty()
               ? models::find_plan(model, batch, world, training, {.memory_bytes = memory_bytes})
               : models::find_plan(model, batch, DeviceMesh(world, dims), training,
                                   {.memory_bytes = memory_bytes});
  };
  dry_run(static_cast<int>(candidate.dp), find, {.hardware = job.hardware});
  return *plan;
}

/// The search's own figures and reasons are those of its sample, and would mislead.
Outcome with_estimate_in_plan(Outcome outcome) {
  Candidate& candidate = outcome.candidate;
  if (candidate.pp == 1 && candidate.micro_batches <= kSearchedMicroBatches) return outcome;
  detail::PlanData data = detail::PlanData::of(*candidate.searched);
  data.step_seconds = outcome.estimate.seconds;
  data.peak_bytes = outcome.estimate.peak_bytes();
  data.reasons = {
      fmt::format("It was searched with a few micro-batches on the ranks of one stage, and then "
                  "estimated with pp={} and {} micro-batches.",
                  candidate.pp, candidate.micro_batches)};
  candidate.searched = detail::PlanData::wrap(data);
  return outcome;
}

Outcome search_with(const PlannedJob& job, const Constraints& given, int64_t pp,
                    int64_t micro_batches, std::vector<MeshDim> dims) {
  Candidate candidate{.pp = pp, .dp = job.ranks / pp, .micro_batches = micro_batches};
  if (pp > 1) {
    candidate.flags.schedule = given.flags.schedule;
    candidate.flags.stages_per_rank = given.flags.stages_per_rank;
    // The search has sharded fully only what is worth gathering for each micro-batch.
    candidate.flags.regather = true;
  }
  const Estimator estimator(job);
  const auto limit = static_cast<double>(job.hardware.memory_bytes);
  double memory_bytes = limit * static_cast<double>(pp);
  std::optional<Outcome> best;
  for (int i = 0; i < kMostSearchesOfPipeline; ++i) {
    try {
      candidate.searched = plan_for_stage(job, candidate, dims, memory_bytes);
    } catch (const Error&) {
      // Its message would name a limit that the user has not given.
      if (best) break;
      if (pp == 1) throw;
      throw Error(fmt::format(
          "no searched plan with pp={} fits in {:.3g} GB; use more --ranks or --micro-batches", pp,
          limit / 1e9));
    }
    dims = candidate.searched->mesh_dims();
    const StepSample sample(job, candidate);
    for (const Candidate& other :
         pp > 1 ? with_other_schedules(job, candidate, given) : std::vector{candidate}) {
      const Estimate estimate = estimator.estimate(other, sample);
      if (!best || is_better(job, estimate, best->estimate)) best = {other, estimate};
    }
    const auto peak = static_cast<double>(best->estimate.peak_bytes());
    if (peak <= limit) return with_estimate_in_plan(*best);
    // What a stage holds does not shrink as fast as what the search sees, so it aims lower.
    memory_bytes = static_cast<double>(candidate.searched->peak_bytes()) *
                   std::pow(limit / peak, i + 1) * 0.99;
  }
  throw Error(
      fmt::format("no searched plan with pp={} fits in {:.3g} GB: the smallest needs {:.3g} GB; "
                  "use more --ranks or --micro-batches",
                  pp, limit / 1e9, static_cast<double>(best->estimate.peak_bytes()) / 1e9));
}

}  // namespace

Outcome search_automatically(const PlannedJob& job, const Constraints& given,
                             std::vector<Outcome> by_hand) {
  std::ranges::stable_sort(by_hand, [&](const Outcome& a, const Outcome& b) {
    return is_better(job, a.estimate, b.estimate);
  });
  std::map<int64_t, int64_t> micro_batches_by_pp;
  for (const auto& [candidate, estimate] : by_hand) {
    if (candidate.pp == 1 ||
        micro_batches_by_pp.size() - micro_batches_by_pp.count(1) < kMostPipelines)
      micro_batches_by_pp.emplace(candidate.pp, candidate.micro_batches);
  }
  micro_batches_by_pp.emplace(1, std::clamp<int64_t>(given.micro_batches, 1, job.batch));
  std::optional<Outcome> best;
  std::string first_refusal;
  for (const auto& [pp, micro_batches] : micro_batches_by_pp) {
    fmt::print(stderr, "searching with pp={} and {} micro-batches\n", pp, micro_batches);
    // Inside a stage, only the ranks of a host are told from the others.
    const int64_t inner = std::gcd<int64_t>(job.ranks / pp, job.hardware.ranks_per_host);
    const std::vector<MeshDim> dims = {{"x", job.ranks / pp / inner}, {"y", inner}};
    try {
      const Outcome outcome =
          search_with(job, given, pp, micro_batches,
                      pp > 1 && dims[0].size > 1 ? dims : std::vector<MeshDim>());
      if (!best || is_better(job, outcome.estimate, best->estimate)) best = outcome;
    } catch (const Error& error) {
      if (first_refusal.empty()) first_refusal = error.what();
    }
  }
  if (!best) throw Error(first_refusal);
  return *best;
}

Outcome search_automatically(const PlannedJob& job, const Constraints& given,
                             const std::string& mesh) {
  std::vector<MeshDim> dims;
  int64_t pp = 1;
  dry_run(static_cast<int>(job.ranks), [&](World& world) {
    const DeviceMesh made(world, parse_mesh_dims(mesh));
    pp = size_along(made, "pp");
    for (const std::string& name : made.names()) {
      if (name != "pp") dims.emplace_back(name, made.size(name));
    }
  });
  const int64_t micro_batches = given.micro_batches > 0 ? std::min(given.micro_batches, job.batch)
                                                        : default_micro_batches(pp, job.batch, 1);
  return search_with(job, given, pp, micro_batches, dims);
}

}  // namespace tessera::tools
