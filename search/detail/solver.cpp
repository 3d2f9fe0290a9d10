#include "tessera/search/detail/solver.h"

#include <algorithm>
#include <cstdint>
#include <limits>
#include <numeric>

namespace tessera::detail {
namespace {

constexpr double kUnbounded = std::numeric_limits<double>::infinity();
/// A smaller gain than this share of the cost is not looked for.
constexpr double kSolverTolerance = 1e-4;
constexpr int kMostRounds = 12;
constexpr int kIterationsPerRound = 4;
constexpr int kIterationsBeforeFilling = 24;
/// How many states a branch and bound may look at after its first assignment.
constexpr int64_t kBranchBudget = 500'000;

}  // namespace

/// Assigns the variables in their order. With the messages, the cost is a sum of one term for each
/// variable, which depends on it and on the earlier ones, and is at least its share of the bound.
class Solver::BranchAndBound {
 public:
  /// It looks for a value below `to_beat`. With `most_bytes`, the value is the seconds alone.
  BranchAndBound(const Solver& solver, double to_beat, double most_bytes = kUnbounded)
      : solver_(solver),
        most_bytes_(most_bytes),
        best_value_(to_beat),
        states_(solver.order_.size()),
        bound_from_(states_.size() + 1),
        bytes_from_(states_.size() + 1) {
    for (size_t depth = states_.size(); depth-- > 0;) {
      const int variable = solver.order_[depth];
      bound_from_[depth] = bound_from_[depth + 1] + solver.bounds_[variable];
      bytes_from_[depth] =
          bytes_from_[depth + 1] + std::ranges::min(solver.problem_.variables[variable].bytes);
    }
  }

  /// Returns the value, and gives `best` its assignment if that is better.
  double run(int64_t budget, Assignment& best) {
    const bool is_limited = most_bytes_ < kUnbounded;
    const double allowance = is_limited ? solver_.price_ * most_bytes_ : 0;
    std::vector<std::vector<Branch>> open = {branches(0, {0, 0, 0})};
    for (bool has_descended = false; !open.empty() && (budget > 0 || !has_descended);) {
      const size_t depth = open.size() - 1;
      std::vector<Branch>& left = open.back();
      if (left.empty() || left.back().cost + bound_from_[depth + 1] - allowance >=
                              best_value_ * (1 - kSolverTolerance)) {
        open.pop_back();
        has_descended = true;
        continue;
      }
      const Branch branch = left.back();
      left.pop_back();
      states_[solver_.order_[depth]] = branch.state;
      if (depth + 1 < states_.size()) {
        budget -= std::ssize(solver_.loops_[solver_.order_[depth + 1]]);
        open.push_back(branches(depth + 1, branch));
        continue;
      }
      has_descended = true;
      const double value = branch.cost - (is_limited ? solver_.price_ * branch.bytes : 0);
      if (value >= best_value_) continue;
      best_value_ = value;
      best = states_;
    }
    return best_value_;
  }

 private:
  /// With the sums up to it.
  struct Branch {
    double cost;
    double bytes;
    int state;
  };

  /// The states that leave room for the later variables, the best last.
  std::vector<Branch> branches(size_t depth, const Branch& before) const {
    const int variable = solver_.order_[depth];
    std::vector<double> costs = solver_.beliefs(variable);
    for (const Arc& arc : solver_.arcs_[variable]) {
      if (!arc.leads_to_earlier) continue;
      const Arc& back = solver_.arcs_[arc.other][arc.back];
      const size_t row = (*back.ports)[states_[arc.other]];
      for (size_t state = 0; state < costs.size(); ++state) {
        const int port = (*arc.ports)[state];
        costs[state] += static_cast<double>(back.seconds[row * arc.message.size() + port]) -
                        back.message[row] - arc.message[port];
      }
    }
    std::vector<Branch> all;
    for (int state = 0; state < std::ssize(costs); ++state) {
      const double bytes = before.bytes + solver_.problem_.variables[variable].bytes[state];
      if (bytes + bytes_from_[depth + 1] <= most_bytes_)
        all.push_back({before.cost + costs[state], bytes, state});
    }
    std::ranges::sort(all, std::greater(),
                      [](const Branch& branch) { return std::pair(branch.cost, branch.state); });
    return all;
  }

  const Solver& solver_;
  double most_bytes_;
  double best_value_;
  Assignment states_;
  /// The least that the variables from each depth on can add.
  std::vector<double> bound_from_;
  std::vector<double> bytes_from_;
};

Solver::Solver(const SelectionProblem& problem, double price)
    : problem_(problem),
      price_(price),
      arcs_(problem.variables.size()),
      bounds_(problem.variables.size()) {
  for (const SelectionProblem::Variable& variable : problem.variables)
    loops_.emplace_back(variable.seconds.size());
  for (const SelectionProblem::Edge& edge : problem.edges) add_arcs(edge);
  choose_order();
}

void Solver::add_arcs(const SelectionProblem::Edge& edge) {
  if (edge.from == edge.to) {
    for (int state = 0; state < std::ssize(edge.from_ports); ++state)
      loops_[edge.from][state] += edge.seconds_of(state, state);
    return;
  }
  const size_t columns = edge.columns;
  const size_t rows = edge.seconds.size() / columns;
  const auto at_from = static_cast<int>(arcs_[edge.from].size());
  const auto at_to = static_cast<int>(arcs_[edge.to].size());
  arcs_[edge.from].push_back(
      {edge.to, at_to, false, &edge.from_ports, edge.seconds, std::vector<float>(rows)});
  arcs_[edge.to].push_back({edge.from, at_from, false, &edge.to_ports, edge.reversed().seconds,
                            std::vector<float>(columns)});
}

/// Depth first, from the variable with most at stake.
void Solver::choose_order() {
  std::vector<int> waiting(arcs_.size());
  std::iota(waiting.begin(), waiting.end(), 0);
  std::vector<double> stakes;
  stakes.reserve(waiting.size());
  for (const SelectionProblem::Variable& variable : problem_.variables)
    stakes.push_back(std::ranges::max(variable.seconds) - std::ranges::min(variable.seconds));
  std::ranges::stable_sort(waiting, {}, [&](int variable) { return stakes[variable]; });
  std::vector<bool> is_placed(arcs_.size());
  while (!waiting.empty()) {
    const int variable = waiting.back();
    waiting.pop_back();
    if (is_placed[variable]) continue;
    is_placed[variable] = true;
    order_.push_back(variable);
    for (Arc& arc : arcs_[variable]) {
      arc.leads_to_earlier = is_placed[arc.other];
      waiting.push_back(arc.other);
    }
  }
}

std::vector<double> Solver::beliefs(int variable) const {
  const SelectionProblem::Variable& own = problem_.variables[variable];
  std::vector<double> costs = loops_[variable];
  for (size_t state = 0; state < costs.size(); ++state)
    costs[state] += own.seconds[state] + price_ * own.bytes[state];
  for (const Arc& arc : arcs_[variable]) {
    for (size_t state = 0; state < costs.size(); ++state)
      costs[state] += arc.message[(*arc.ports)[state]];
  }
  return costs;
}

double Solver::send(int variable, bool to_earlier) {
  const std::vector<double> costs = beliefs(variable);
  const std::vector<Arc>& arcs = arcs_[variable];
  const int64_t receivers = std::ranges::count(arcs, to_earlier, &Arc::leads_to_earlier);
  const double share =
      1 / static_cast<double>(std::max({receivers, std::ssize(arcs) - receivers, int64_t{1}}));
  double bound = (1 - share * static_cast<double>(receivers)) * std::ranges::min(costs);
  for (const Arc& arc : arcs) {
    if (arc.leads_to_earlier != to_earlier) continue;
    std::vector<double> by_port(arc.message.size(), kUnbounded);
    for (size_t state = 0; state < costs.size(); ++state) {
      const int port = (*arc.ports)[state];
      by_port[port] = std::min(by_port[port], share * costs[state] - arc.message[port]);
    }
    std::vector<float>& message = arcs_[arc.other][arc.back].message;
    const double start = least_by_column(by_port, arc.seconds, message);
    const float least = std::ranges::min(message);
    for (float& entry : message) entry -= least;
    bound += start + least;
  }
  return bound;
}

double Solver::iterate() {
  for (const int variable : order_) send(variable, false);
  for (size_t i = order_.size(); i-- > 0;) bounds_[order_[i]] = send(order_[i], true);
  return std::accumulate(bounds_.begin(), bounds_.end(), 0.0);
}

Assignment Solver::solve() {
  Assignment best;
  double value = kUnbounded;
  double bound = -kUnbounded;
  for (int round = 0; round < kMostRounds; ++round) {
    const double before = bound;
    for (int i = 0; i < kIterationsPerRound; ++i) bound = iterate();
    value = BranchAndBound(*this, value).run(0, best);
    if (value - bound <= kSolverTolerance * value) return best;
    if (bound - before <= kSolverTolerance * value / 10) break;
  }
  BranchAndBound(*this, value).run(kBranchBudget, best);
  return best;
}

Assignment Solver::solve_within(double most_bytes, const Assignment& fitting) {
  for (int i = 0; i < kIterationsBeforeFilling; ++i) iterate();
  Assignment best = fitting;
  BranchAndBound(*this, problem_.seconds(fitting), most_bytes).run(kBranchBudget, best);
  return best;
}

}  // namespace tessera::detail
