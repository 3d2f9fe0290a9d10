// tessera-bench-plans: dry-runs searched plans beside all hand plans, and prints the manual's
// table.

#include <chrono>
#include <cmath>

#include <fmt/core.h>

#include "tessera/inspect/dry_run.h"

#include "benchmarks/plans/jobs.h"
#include "tools/common/command_line.h"
#include "tools/common/flag_parser.h"

namespace {

using namespace tessera;
using namespace tessera::benchmarks;
using tools::print_now;

constexpr double kLooseBytes = 80e9;
/// The tight limit is this share of what the best hand plan needs under the loose one, unless no
/// hand plan would then fit.
constexpr double kTightShare = 0.7;

struct PlanFlags {
  std::string model;
  int64_t dims = 0;
  int64_t layer_factor = 1;
  bool shows_plans = false;
  bool only_searches = false;
};

/// Each dim gets a role that is not before its outer neighbour's, and those of one role are merged.
void add_meshes(const PlanJob& job, const Shape& sizes, size_t first_role,
                const std::vector<MeshDim>& outer, std::vector<std::vector<MeshDim>>& all) {
  if (sizes.empty()) {
    all.push_back(outer);
    return;
  }
  for (size_t role = first_role; role < job.roles.size(); ++role) {
    std::vector<MeshDim> dims = outer;
    if (dims.empty() || dims.back().name != job.roles[role]) dims.emplace_back(job.roles[role], 1);
    dims.back().size *= sizes[0];
    add_meshes(job, sizes.slice(1, sizes.size()), role, dims, all);
  }
}

struct HandResult {
  HandPlan plan;
  double seconds;
  double bytes;
};

class HandPlans {
 public:
  HandPlans(const PlanJob& job, const Shape& sizes, int64_t rows)
      : job_(job), ranks_(static_cast<int>(numel(sizes))), rows_(rows) {
    std::vector<std::vector<MeshDim>> meshes;
    add_meshes(job, sizes, 0, {}, meshes);
    for (const std::vector<MeshDim>& dims : meshes) {
      const bool has_tp = dims.back().name == "tp" && job.has_sequence_parallel_plan;
      for (int choice = 0; choice < (has_tp ? 4 : 2); ++choice)
        without_recomputing_.push_back(run({dims, choice >= 2, choice % 2 == 1}));
    }
  }

  /// Recomputing only adds time, so it is tried only on plans that could then still win.
  std::optional<HandResult> best_within(double most_bytes) {
    std::ranges::stable_sort(without_recomputing_, {}, &HandResult::seconds);
    std::optional<HandResult> best;
    const auto consider = [&](const HandResult& result) {
      if (result.bytes <= most_bytes && (!best || result.seconds < best->seconds)) best = result;
      return result.bytes <= most_bytes;
    };
    for (const HandResult& plain : without_recomputing_) {
      if ((best && plain.seconds >= best->seconds) || consider(plain) ||
          !job_.can_recompute_by_hand)
        continue;
      for (const bool cheap_ops_only : {false, true}) {
        HandPlan plan = plain.plan;
        plan.cheap_ops_only = cheap_ops_only;
        for (plan.recompute_every = 1; plan.recompute_every <= 8 && consider(run(plan));)
          ++plan.recompute_every;
      }
    }
    return best;
  }

  double least_bytes() const {
    double least = HUGE_VAL;
    for (HandResult result : without_recomputing_) {
      result.plan.recompute_every = 1;
      least = std::min(
          {least, result.bytes, job_.can_recompute_by_hand ? run(result.plan).bytes : least});
    }
    return least;
  }

 private:
  HandResult run(const HandPlan& plan) const {
    const DryRunReport report = dry_run(ranks_, [&](World& world) {
      job_.step_by_hand(DeviceMesh(world, plan.dims), plan, rows_);
    });
    return {plan, report.step.seconds(), static_cast<double>(report.peak.total())};
  }

  const PlanJob& job_;
  int ranks_;
  int64_t rows_;
  std::vector<HandResult> without_recomputing_;
};

std::string in_words(const HandPlan& plan) {
  std::string words;
  for (const MeshDim& dim : plan.dims)
    words += fmt::format("{}{}={}", words.empty() ? "" : ",", dim.name, dim.size);
  return words + (plan.sequence_parallel ? " S" : "") + (plan.shard_optimizer ? " O" : "") +
         (plan.recompute_every == 0
              ? ""
              : fmt::format(" {}{}", plan.cheap_ops_only ? "C" : "R", plan.recompute_every));
}

void print_row(const PlanJob& job, const Shape& sizes, int64_t rows, double most_bytes,
               const std::optional<HandResult>& by_hand, const PlanFlags& flags) {
  std::optional<search::Plan> plan;
  std::string refusal;
  const auto start = std::chrono::steady_clock::now();
  try {
    dry_run(static_cast<int>(numel(sizes)),
            [&](World& world) { plan = job.search(DeviceMesh(world, sizes), rows, most_bytes); });
  } catch (const Error& error) {
    refusal = error.what();
    if (refusal.find("no plan fits") == std::string::npos) throw;
  }
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  std::string mesh;
  for (const int64_t size : sizes) mesh += fmt::format("{}{}", mesh.empty() ? "" : "x", size);
  print_now(fmt::format(
      "| {} | {} | {} | {:.3g} | {} | {} | {} | {:.1f} |\n", job.name, mesh, rows, most_bytes / 1e9,
      by_hand ? fmt::format("{} | {:.2f}", in_words(by_hand->plan), by_hand->seconds * 1e3)
              : "none fits | -",
      plan ? fmt::format("{:.2f} | {:.3g}", plan->step_seconds() * 1e3,
                         static_cast<double>(plan->peak_bytes()) / 1e9)
           : "none fits | -",
      plan && by_hand ? fmt::format("{:.3f}", plan->step_seconds() / by_hand->seconds) : "-",
      taken.count()));
  if (flags.shows_plans) print_now((plan ? to_string(*plan) : refusal) + "\n");
}

void print_table(const PlanFlags& flags) {
  print_now(
      "| Model | Mesh | Rows | Limit (GB) | Best hand plan | Its step (ms) | Searched (ms) | Peak "
      "(GB) | Ratio | Search (s) |\n"
      "|---|---|---|---|---|---|---|---|---|---|\n");
  for (const PlanJob& job : plan_jobs(flags.layer_factor)) {
    for (const auto& [sizes, rows] : job.meshes) {
      if (!job.name.starts_with(flags.model) || (flags.dims > 0 && sizes.size() != flags.dims))
        continue;
      if (flags.only_searches) {
        print_row(job, sizes, rows, kLooseBytes, {}, flags);
        continue;
      }
      HandPlans by_hand(job, sizes, rows);
      const std::optional<HandResult> loose = by_hand.best_within(kLooseBytes);
      print_row(job, sizes, rows, kLooseBytes, loose, flags);
      const double tight = std::max(kTightShare * (loose ? loose->bytes : kLooseBytes),
                                    1.01 * by_hand.least_bytes());
      print_row(job, sizes, rows, tight, by_hand.best_within(tight), flags);
    }
  }
}

}  // namespace

int main(int argc, char** argv) {
  PlanFlags flags;
  tools::FlagParser parser("Dry-runs searched plans beside hand plans, on H100s.");
  parser.add_text("--model", flags.model, "Only the models whose names start so");
  parser.add_number("--dims", flags.dims, "Only the meshes of so many dims", 1, 3);
  parser.add_number("--layer-factor", flags.layer_factor,
                    "Give the language models so many times their layers", 1, 100);
  parser.add_switch("--plans", flags.shows_plans, "Print each searched plan");
  parser.add_switch("--only-search", flags.only_searches,
                    "Leave out the hand plans and the tight limit");
  try {
    const std::optional<std::string> help = parser.parse(argc, argv);
    help ? print_now(*help) : print_table(flags);
    return 0;
  } catch (const std::exception& error) {
    fmt::print(stderr, "tessera-bench-plans: {}\n", error.what());
    return 1;
  }
}
