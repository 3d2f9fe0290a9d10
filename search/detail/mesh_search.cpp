// The solver proposes plans by the forecast, and dry runs judge them. Each dry run also shows how
// far the forecast of memory is off, which moves the limit for the next proposal.

#include "tessera/search/detail/mesh_search.h"

#include <cmath>

#include "tessera/base/detail/format.h"
#include "tessera/base/detail/scoped.h"
#include "tessera/inspect/detail/table.h"
#include "tessera/search/detail/frontier.h"
#include "tessera/search/detail/like_storage.h"
#include "tessera/search/detail/plan_writer.h"
#include "tessera/search/detail/preference.h"

namespace tessera::detail {
namespace {

constexpr std::array<Contention, 4> kContentions = {{{0.3}, {0.02, 4}, {1}, {0.02}}};
constexpr int kMostProposalsPerGuess = 5;
constexpr int kMostFittings = 5;
constexpr std::array kSharesOfHighestPrice = {1.0, 0.03, 0.003};
/// A plan that seems slower than the best by less than this factor may still win.
constexpr double kForecastSlack = 1.15;
constexpr int kAlternatives = 3;
constexpr size_t kMostRunnersUp = 24;
/// Of two plans that are about as quick, the smaller wins: twice the memory counts as this much
/// more time.
constexpr double kWeightOfMemory = 0.001;
/// As a share of the limit.
constexpr double kDoubt = 0.15;
/// Once a plan fits, dry runs go on only while they come to fewer ops than this in all.
constexpr int64_t kMostJudgedOps = 60'000;

std::string bytes_in_words(int64_t bytes) {
  return bytes == 0 ? "0 B" : with_unit(static_cast<double>(bytes), "B");
}

class MeshSearch {
 public:
  MeshSearch(const Trial& trial, double most_bytes, const DeviceMesh& mesh)
      : trial_(trial),
        most_bytes_(most_bytes),
        outline_(trial.model),
        graph_(list_step(trial, outline_, mesh)),
        unwatched_(RankContext::current().sinks, {}),
        prices_(trial.hardware, mesh),
        choices_(graph_, outline_, trial, mesh, prices_),
        forecast_(graph_, choices_, static_cast<int>(outline_.blocks.size())) {}

  JudgedPlan run() {
    for (const Contention contention : kContentions) {
      // The forecast of memory is trusted at first, and then held to what the last plan needed.
      for (int i = 0; i < kMostProposalsPerGuess && may_judge_more(); ++i) {
        const double underestimate = i < 2 ? least_underestimate() : last_underestimate_;
        explore(contention, most_bytes_ - underestimate);
        const Assignment* states = quickest_untried(contention, underestimate);
        if (states != nullptr && try_to_fit(*states, underestimate)) break;
      }
      try_storing_alike();
    }
    Frontier& plain = frontier(Recomputation::none, kContentions[0]);
    if (may_judge_more()) plain.add_alternatives(kAlternatives);
    for (const Frontier::Point& found : plain.points()) costs_of(found.states);
    // The runners-up get the benefit of the doubt.
    for (size_t i = 0; i < kMostRunnersUp && may_judge_more(); ++i) {
      const Contention contention = kContentions[i % kContentions.size()];
      const double underestimate = i / kContentions.size() % 2 == 0
                                       ? last_underestimate_
                                       : least_underestimate() - kDoubt * most_bytes_;
      if (i / kContentions.size() == 1) explore(contention, most_bytes_ - underestimate);
      if (const Assignment* states = quickest_untried(contention, underestimate))
        try_to_fit(*states, underestimate);
    }
    try_storing_alike();
    if (!has_fitting()) try_smallest();
    JudgedPlan chosen = best().second;
    chosen.plan.reasons = reasons_for(chosen);
    return chosen;
  }

 private:
  using Proposal = std::pair<Assignment, Forecast::Recomputed>;

  bool fits(const JudgedPlan& judged) const {
    return static_cast<double>(judged.report.peak.total()) <= most_bytes_;
  }

  Preference order_of(const DryRunReport& report) const {
    const int64_t bytes = report.peak.total();
    return preference(report.step.seconds() * (1 + kWeightOfMemory * std::log2(bytes + 1)), bytes,
                      most_bytes_);
  }

  const std::pair<const Proposal, JudgedPlan>& best() const {
    return *std::ranges::min_element(
        judged_, {}, [&](const auto& entry) { return order_of(entry.second.report); });
  }

  bool has_fitting() const { return !judged_.empty() && fits(best().second); }

  bool may_judge_more() const {
    return !has_fitting() ||
           std::ssize(judged_) * std::ssize(graph_.nodes) * graph_.micro_batches < kMostJudgedOps;
  }

  Frontier& frontier(Recomputation recomputation, Contention contention) {
    const std::pair key(recomputation, contention);
    if (!frontiers_.contains(key))
      frontiers_.try_emplace(key, forecast_.problem(recomputation, contention));
    return frontiers_.at(key);
  }

  const Forecast::Costs& costs_of(const Assignment& states) {
    if (!costs_.contains(states)) costs_.emplace(states, forecast_.costs_of(states));
    return costs_.at(states);
  }

  double least_underestimate() const {
    double least = 0;
    for (const auto& [states, bytes] : underestimates_) least = std::min(least, bytes);
    return least;
  }

  /// Has the solver find the trades of time for memory around a limit on the forecast.
  void explore(Contention contention, double most_bytes) {
    using enum Recomputation;
    for (const Recomputation recomputation : {none, cheap_ops, all}) {
      const Forecast::Recomputed recomputed = forecast_.everywhere(recomputation);
      const auto peak = [&](const Assignment& states) {
        return costs_of(states).peak_bytes(recomputed);
      };
      trial_.on_progress();
      Frontier& own = frontier(recomputation, contention);
      if (peak(own.at_price(0).states) <= most_bytes && recomputation == none) return;
      const Frontier::Point point = own.within(most_bytes, peak);
      // Where only some blocks are recomputed, that sets the price of memory.
      if (recomputation == cheap_ops) own.at_price(costs_of(point.states).price_of_recomputing());
      for (const Frontier::Point& found : own.points()) costs_of(found.states);
    }
  }

  /// Of all that the solver has found, and that may fit and win by the forecast.
  const Assignment* quickest_untried(Contention contention, double underestimate) const {
    const double most_bytes = most_bytes_ - underestimate;
    double to_beat = HUGE_VAL;
    if (has_fitting()) {
      // Where the forecast of the best is too slow, that of the others is too.
      const auto& [proposal, judged] = best();
      to_beat = std::max(judged.plan.step_seconds,
                         costs_.at(proposal.first).seconds(proposal.second, {0}));
    }
    const Assignment* quickest = nullptr;
    double least_seconds = HUGE_VAL;
    for (const auto& [states, costs] : costs_) {
      if (underestimates_.contains(states)) continue;
      const Forecast::Recomputed recomputed = costs.with_savings(costs.savings_within(most_bytes));
      const double seconds = costs.seconds(recomputed, contention);
      if (costs.peak_bytes(recomputed) > most_bytes || seconds >= least_seconds ||
          costs.seconds(recomputed, {0}) > to_beat * kForecastSlack)
        continue;
      quickest = &states;
      least_seconds = seconds;
    }
    return quickest;
  }

  /// Recomputes more blocks, or fewer, until the dry run is just within the limit.
  bool try_to_fit(const Assignment& states, double underestimate) {
    const Forecast::Costs& costs = costs_of(states);
    // The most savings that were too few and the fewest that were enough, each with its peak.
    std::pair<int, double> over(-1, 0);
    std::pair<int, double> under(costs.savings() + 1, 0);
    for (int i = 0; i < kMostFittings && under.first - over.first > 1; ++i) {
      const bool is_bracketed = over.second > 0 && under.second > 0;
      const double guess = is_bracketed ? over.first + std::ceil((under.first - over.first) *
                                                                 (over.second - most_bytes_) /
                                                                 (over.second - under.second))
                                        : costs.savings_within(most_bytes_ - underestimate);
      if (guess >= under.first && !is_bracketed) break;
      const int count = std::clamp(static_cast<int>(guess), over.first + 1, under.first - 1);
      const JudgedPlan& judged = judge({states, costs.with_savings(count)});
      (fits(judged) ? under : over) = {count, static_cast<double>(judged.plan.peak_bytes)};
      underestimate = underestimates_[states];
      // Recomputing more would not make it quicker, and recomputing less not by much.
      const double to_beat = has_fitting() ? best().second.plan.step_seconds : HUGE_VAL;
      if (judged.plan.step_seconds > to_beat * (fits(judged) ? kForecastSlack : 1) ||
          !may_judge_more())
        break;
    }
    return under.second > 0;
  }

  /// The forecast does not know that the collectives of one block wait for each other.
  void try_storing_alike() {
    if (judged_.empty()) return;
    const Assignment base = best().first.first;
    for (const Assignment& states : with_like_storage(graph_, choices_, base)) {
      if (!underestimates_.contains(states) && may_judge_more())
        try_to_fit(states, underestimates_[base]);
    }
  }

  /// What it tries does not depend on the limit, so the least memory that it names is enough.
  void try_smallest() {
    std::map<Proposal, JudgedPlan> smallest;
    for (const Recomputation recomputation :
         {Recomputation::all, Recomputation::cheap_ops, Recomputation::none}) {
      if (std::ssize(smallest) * std::ssize(graph_.nodes) > kMostJudgedOps) break;
      for (const double share : kSharesOfHighestPrice) {
        const Assignment base = frontier(recomputation, kContentions[0]).smallest(share).states;
        std::vector<Assignment> all = with_like_storage(graph_, choices_, base);
        all.push_back(base);
        for (const Assignment& states : all) {
          const Forecast::Costs& costs = costs_of(states);
          const Proposal proposal(states, recomputation == Recomputation::all
                                              ? forecast_.everywhere(recomputation)
                                              : costs.with_savings(costs.savings()));
          smallest.emplace(proposal, judge(proposal));
        }
      }
    }
    judged_ = std::move(smallest);
  }

  const JudgedPlan& judge(const Proposal& proposal) {
    if (judged_.contains(proposal)) return judged_.at(proposal);
    const auto& [states, recomputed] = proposal;
    PlanData plan =
        write_plan(graph_, outline_, choices_, states, recomputed, trial_.dims, prices_);
    const auto dry_run_of = [&, runnable = PlanData::wrap(plan)](int rank) {
      return trial_.judge(runnable, graph_.grows_in_first_step ? 2 : 1, rank);
    };
    DryRunReport report = dry_run_of(0);
    // The first rank has the largest chunks, but an op may leave more on the last.
    if (trial_.ranks.size() > 1 &&
        (!has_fitting() || order_of(report) < order_of(best().second.report))) {
      DryRunReport last = dry_run_of(static_cast<int>(trial_.ranks.size()) - 1);
      if (last.peak.total() > report.peak.total()) std::swap(report, last);
      if (last.step.seconds() > report.step.seconds()) report.step = last.step;
    }
    plan.hardware = trial_.hardware.name;
    plan.step_seconds = report.step.seconds();
    plan.peak_bytes = report.peak.total();
    underestimates_[states] = last_underestimate_ =
        static_cast<double>(plan.peak_bytes) - costs_of(states).peak_bytes(recomputed);
    return judged_.emplace(proposal, JudgedPlan{std::move(plan), std::move(report)}).first->second;
  }

  std::vector<std::string> reasons_for(const JudgedPlan& chosen) const {
    const DryRunReport& report = chosen.report;
    std::vector<std::string> reasons = {text(
        "A step computes for {} and waits for {}.", with_unit(report.step.compute_seconds, "s"),
        report.step.waiting_seconds > 0 ? with_unit(report.step.waiting_seconds, "s") : "nothing")};
    for (const auto& [dims, work] : report.by_mesh_dim) {
      if (dims.empty() || work.received_bytes == 0) continue;
      reasons.push_back(
          text("Along {}, {} collectives bring a rank {}, and {:.0f}% of their time is hidden.",
               dims, work.collectives, bytes_in_words(work.received_bytes),
               std::max(100 * (1 - work.waiting_seconds / work.communication_seconds), 0.0)));
    }
    reasons.push_back(text("Of the {} allowed, the peak has {}.", with_unit(most_bytes_, "B"),
                           memory_in_words(report)));
    const JudgedPlan& fastest = std::ranges::min_element(judged_, {}, [](const auto& entry) {
                                  return entry.second.plan.step_seconds;
                                })->second;
    reasons.push_back(text(
        "The search made {} choices, and dry-ran its best {} plans. This is the fastest that fits.",
        choices_.variables.size(), judged_.size()));
    if (fastest.plan.step_seconds < 0.99 * chosen.plan.step_seconds) {
      reasons.push_back(text("With {} ({} bytes) of memory, a step would take {}.",
                             bytes_in_words(fastest.plan.peak_bytes), fastest.plan.peak_bytes,
                             with_unit(fastest.plan.step_seconds, "s")));
    }
    return reasons;
  }

  const Trial& trial_;
  double most_bytes_;
  ModelOutline outline_;
  StepGraph graph_;
  /// Nobody reads the report of the dry run around the search, whose counting takes time.
  Scoped<std::vector<EventSink*>> unwatched_;
  Prices prices_;
  Choices choices_;
  Forecast forecast_;
  std::map<std::pair<Recomputation, Contention>, Frontier> frontiers_;
  std::map<Assignment, Forecast::Costs> costs_;
  std::map<Assignment, double> underestimates_;
  double last_underestimate_ = 0;
  std::map<Proposal, JudgedPlan> judged_;
};

}  // namespace

JudgedPlan search_mesh(const Trial& trial, double most_bytes) {
  JudgedPlan found;
  trial.run([&](const DeviceMesh& mesh) { found = MeshSearch(trial, most_bytes, mesh).run(); });
  return found;
}

std::string memory_in_words(const DryRunReport& report) {
  const MemoryUse& peak = report.peak;
  std::map<std::string, int64_t> by_row;
  for (const auto& [module, use] : report.peak_by_module) by_row[module_row(module)] += use.total();
  std::string words =
      text("{} of parameters, {} of gradients, {} of optimizer state and {} of activations",
           bytes_in_words(peak.parameters), bytes_in_words(peak.gradients),
           bytes_in_words(peak.optimizer), bytes_in_words(peak.activations));
  by_row.erase(module_row(""));
  if (by_row.empty()) return words;
  const auto& [row, bytes] =
      *std::ranges::max_element(by_row, {}, [](const auto& entry) { return entry.second; });
  return words + text("; {} holds most, {}", printable_text(row), bytes_in_words(bytes));
}

}  // namespace tessera::detail
