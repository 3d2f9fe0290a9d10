#include "tessera/search/find_plan.h"

#include <chrono>
#include <cmath>
#include <numeric>

#include "tessera/base/detail/format.h"
#include "tessera/base/rank_context.h"
#include "tessera/checkpoint/detail/agreement.h"
#include "tessera/inspect/detail/table.h"
#include "tessera/search/detail/mesh_search.h"
#include "tessera/search/detail/preference.h"

namespace tessera::search {
namespace {

using namespace detail;

/// A mesh with more dims must be this much quicker to be chosen.
constexpr double kGainOfAnotherDim = 0.995;

class PlanSearch {
 public:
  PlanSearch(const nn::Module& model, const Step& step, const Options& options, const World& world,
             Device device, std::function<void()> on_progress)
      : trial_{model,        step,
               options,      options.hardware ? *options.hardware : hardware_of(world, device),
               world.size(), {},
               {},           std::move(on_progress)},
        most_bytes_(options.memory_bytes.value_or(trial_.hardware.memory_bytes)) {
    for (const nn::NamedParameter& named : model.distinct_parameters()) {
      if (named.parameter.placements().empty()) continue;
      fail(
          "find_plan: \"{}\" is placed already; search with a model that has no plan and no values "
          "yet",
          named.name);
    }
    if (!step) fail("find_plan: the step is empty; pass a function that returns the loss");
    if (!(most_bytes_ >= 1))
      fail("find_plan: memory_bytes is {}; give 1 or more, or leave it out", most_bytes_);
  }

  void try_mesh(std::vector<MeshDim> dims, std::vector<int> ranks) {
    const auto large = std::ranges::count_if(dims, [](const MeshDim& dim) { return dim.size > 1; });
    if (large > kMaxSearchedDims) {
      fail(
          "find_plan: the mesh has {} dims of several ranks, and the limit is {}; flatten some, "
          "since a plan uses a dim in any way that it needs",
          large, kMaxSearchedDims);
    }
    trial_.dims = std::move(dims);
    trial_.ranks = std::move(ranks);
    JudgedPlan found = search_mesh(trial_, most_bytes_);
    const PlanData& plan = found.plan;
    tried_.push_back(text("{} ({})", plan.mesh_text(),
                          fits(plan) ? with_unit(plan.step_seconds, "s") : "does not fit"));
    const auto order = [&](const PlanData& some, double factor) {
      return preference(some.step_seconds * factor, some.peak_bytes, most_bytes_);
    };
    if (!best_ ||
        order(plan, 1) <
            order(best_->plan, plan.mesh.size() > best_->plan.mesh.size() ? kGainOfAnotherDim : 1))
      best_ = std::move(found);
  }

  /// One dim, then each division into two, and then the best of those with a third.
  void try_meshes() {
    const int64_t ranks = trial_.world_size;
    const int64_t host = trial_.hardware.ranks_per_host;
    try_sizes({ranks});
    for (int64_t inner = 2; inner < ranks; ++inner) {
      const bool is_aligned = host % inner == 0 || inner % host == 0 || ranks <= host;
      // Within a host, the order of two dims makes no difference.
      if (ranks % inner == 0 && is_aligned && (ranks > host || inner * inner <= ranks))
        try_sizes({ranks / inner, inner});
    }
    if (best_->plan.mesh.size() == 1 || ranks <= host) return;
    const int64_t outer = best_->plan.mesh[0].size;
    const int64_t inner = best_->plan.mesh[1].size;
    const int64_t middle = std::gcd(outer, inner < host ? host / inner : host);
    if (inner > host) {
      try_sizes({outer, inner / host, host});
    } else if (middle > 1 && middle < outer) {
      try_sizes({outer / middle, middle, inner});
    }
  }

  Plan result() {
    PlanData& plan = best_->plan;
    if (!fits(plan)) {
      fail(
          "find_plan: no plan fits in {}. The smallest that it finds, on {}, needs {} ({} bytes): "
          "{}. Give it that memory, more ranks or a smaller batch",
          with_unit(most_bytes_, "B"), plan.mesh_text(),
          with_unit(static_cast<double>(plan.peak_bytes), "B"), plan.peak_bytes,
          memory_in_words(best_->report));
    }
    if (tried_.size() > 1) plan.reasons.push_back(text("The meshes tried were {}.", join(tried_)));
    return PlanData::wrap(plan);
  }

 private:
  bool fits(const PlanData& plan) const {
    return static_cast<double>(plan.peak_bytes) <= most_bytes_;
  }

  void try_sizes(const Shape& sizes) {
    std::vector<MeshDim> dims;
    for (const int64_t size : sizes) dims.emplace_back(std::string(1, "xyz"[dims.size()]), size);
    std::vector<int> ranks(trial_.world_size);
    std::iota(ranks.begin(), ranks.end(), 0);
    try_mesh(std::move(dims), std::move(ranks));
  }

  Trial trial_;
  double most_bytes_;
  std::optional<JudgedPlan> best_;
  std::vector<std::string> tried_;
};

using Finder = std::function<Plan(std::function<void()> on_progress)>;

/// Only the first rank searches, so no difference in the ranks' arithmetic can give two plans. It
/// sends an empty text now and then, so that a long search does not look like a rank that hangs.
Plan as_on_first_rank(const World& world, const Finder& find) {
  if (world.is_dry_run() || world.size() == 1) return find([] {});
  constexpr char kFound = '+';
  std::string message;
  if (world.rank() == 0) {
    using Clock = std::chrono::steady_clock;
    Clock::time_point last = Clock::now();
    const auto show_progress = [&, &real = RankContext::current()] {
      if (Clock::now() - last < std::chrono::milliseconds(250)) return;
      const RankContext::Scope outside_dry_run(real);
      broadcast_text(world, "", 0);
      last = Clock::now();
    };
    try {
      message = kFound + to_json(find(show_progress));
    } catch (const std::exception& error) {
      message = text("-{}", error.what());
    }
  }
  do {
    message = broadcast_text(world, message, 0);
  } while (message.empty());
  if (message[0] != kFound) throw Error(message.substr(1));
  return PlanData::wrap(parse_plan(message.substr(1), "Plan"));
}

}  // namespace

Plan find_plan(const nn::Module& model, const Step& step, const DeviceMesh& mesh,
               const Options& options) {
  return as_on_first_rank(mesh.world(), [&](std::function<void()> on_progress) {
    std::vector<MeshDim> dims;
    for (const std::string& name : mesh.names()) dims.emplace_back(name, mesh.size(name));
    PlanSearch search(model, step, options, mesh.world(), mesh.device(), std::move(on_progress));
    search.try_mesh(dims, mesh.ranks());
    return search.result();
  });
}

Plan find_plan(const nn::Module& model, const Step& step, const World& world,
               const Options& options) {
  return as_on_first_rank(world, [&](std::function<void()> on_progress) {
    if (!options.pins.empty())
      fail("find_plan: a pin has a placement for each mesh dim; pass a mesh in place of the world");
    PlanSearch search(model, step, options, world, options.device, std::move(on_progress));
    search.try_meshes();
    return search.result();
  });
}

}  // namespace tessera::search
