#include "tessera/search/detail/elimination.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "tessera/search/detail/solver.h"

namespace tessera::detail {
namespace {

using PricedEdge = SelectionProblem::Edge;

/// Gives states the same port where both lists do. It returns the pair that each port stands for.
std::vector<std::pair<int, int>> merge_ports(const std::vector<int>& a, const std::vector<int>& b,
                                             std::vector<int>& merged) {
  std::map<std::pair<int, int>, int> numbers;
  std::vector<std::pair<int, int>> pairs;
  for (size_t state = 0; state < a.size(); ++state) {
    const auto [known, is_new] = numbers.try_emplace({a[state], b[state]}, numbers.size());
    if (is_new) pairs.push_back(known->first);
    merged.push_back(known->second);
  }
  return pairs;
}

/// Of two edges with the same ends in the same order.
PricedEdge sum_of(const PricedEdge& a, const PricedEdge& b) {
  PricedEdge sum{a.from, a.to, {}, {}, 0, {}};
  const auto rows = merge_ports(a.from_ports, b.from_ports, sum.from_ports);
  const auto columns = merge_ports(a.to_ports, b.to_ports, sum.to_ports);
  sum.columns = static_cast<int>(columns.size());
  sum.seconds.reserve(rows.size() * columns.size());
  for (const auto& [row_of_a, row_of_b] : rows) {
    for (const auto& [of_a, of_b] : columns)
      sum.seconds.push_back(a.seconds[row_of_a * a.columns + of_a] +
                            b.seconds[row_of_b * b.columns + of_b]);
  }
  return sum;
}

class Elimination {
 public:
  Elimination(const SelectionProblem& problem, double price)
      : neighbours_(problem.variables.size()) {
    for (const SelectionProblem::Variable& variable : problem.variables) {
      std::vector<double>& costs = costs_.emplace_back(variable.seconds);
      for (size_t state = 0; state < costs.size(); ++state)
        costs[state] += price * variable.bytes[state];
    }
    for (const PricedEdge& edge : problem.edges) add(edge);
  }

  Assignment solve() {
    // By the number of neighbours, so that what is cheap to eliminate goes first.
    std::set<std::pair<size_t, int>> left;
    for (int i = 0; i < std::ssize(costs_); ++i) left.emplace(neighbours_[i].size(), i);
    while (!left.empty() && left.begin()->first <= 2) {
      const int variable = left.extract(left.begin()).value().second;
      const std::set<int> around = neighbours_[variable];
      for (const int other : around) left.erase({neighbours_[other].size(), other});
      eliminate(variable);
      for (const int other : around) left.emplace(neighbours_[other].size(), other);
    }
    Assignment states(costs_.size());
    if (!left.empty()) solve_rest(left, states);
    for (size_t i = eliminated_.size(); i-- > 0;) {
      const auto& [variable, edges] = eliminated_[i];
      std::vector<double>& costs = costs_[variable];
      for (const PricedEdge& edge : edges) {
        for (int state = 0; state < std::ssize(costs); ++state)
          costs[state] += edge.seconds_of(state, states[edge.to]);
      }
      states[variable] = static_cast<int>(std::ranges::min_element(costs) - costs.begin());
    }
    return states;
  }

 private:
  void add(PricedEdge edge) {
    if (edge.from == edge.to) {
      for (int state = 0; state < std::ssize(edge.from_ports); ++state)
        costs_[edge.from][state] += edge.seconds_of(state, state);
      return;
    }
    if (neighbours_[edge.from].contains(edge.to)) edge = sum_of(edge, take(edge.from, edge.to));
    neighbours_[edge.from].insert(edge.to);
    neighbours_[edge.to].insert(edge.from);
    const std::pair<int, int> ends = std::minmax(edge.from, edge.to);
    edges_.emplace(ends, std::move(edge));
  }

  PricedEdge take(int from, int to) {
    neighbours_[from].erase(to);
    neighbours_[to].erase(from);
    PricedEdge edge = std::move(edges_.extract(std::minmax(from, to)).mapped());
    return edge.from == from ? std::move(edge) : edge.reversed();
  }

  void eliminate(int variable) {
    std::vector<PricedEdge> edges;
    while (!neighbours_[variable].empty())
      edges.push_back(take(variable, *neighbours_[variable].begin()));
    if (edges.size() == 1) fold(costs_[variable], edges[0]);
    if (edges.size() == 2) bridge(costs_[variable], edges[0], edges[1]);
    eliminated_.emplace_back(variable, std::move(edges));
  }

  void fold(const std::vector<double>& costs, const PricedEdge& edge) {
    std::vector<double> starts(edge.seconds.size() / edge.columns, HUGE_VAL);
    for (size_t state = 0; state < costs.size(); ++state)
      starts[edge.from_ports[state]] = std::min(starts[edge.from_ports[state]], costs[state]);
    std::vector<float> least(edge.columns);
    const double start = least_by_column(starts, edge.seconds, least);
    for (size_t state = 0; state < edge.to_ports.size(); ++state)
      costs_[edge.to][state] += start + least[edge.to_ports[state]];
  }

  /// What all of a row has in common goes to the costs of its states, and leaves the floats small.
  void bridge(const std::vector<double>& costs, const PricedEdge& a, const PricedEdge& b) {
    PricedEdge edge{a.to,       b.to,
                    a.to_ports, b.to_ports,
                    b.columns,  std::vector<float>(static_cast<size_t>(a.columns) * b.columns)};
    std::vector<double> common(a.columns);
    std::vector<double> starts;
    for (size_t port = 0; port < common.size(); ++port) {
      starts.assign(b.seconds.size() / b.columns, HUGE_VAL);
      for (size_t state = 0; state < costs.size(); ++state) {
        double& start = starts[b.from_ports[state]];
        start = std::min(
            start,
            costs[state] + a.seconds[static_cast<size_t>(a.from_ports[state]) * a.columns + port]);
      }
      common[port] = least_by_column(starts, b.seconds,
                                     std::span(edge.seconds).subspan(port * b.columns, b.columns));
    }
    for (size_t state = 0; state < a.to_ports.size(); ++state)
      costs_[a.to][state] += common[a.to_ports[state]];
    add(std::move(edge));
  }

  void solve_rest(const std::set<std::pair<size_t, int>>& left, Assignment& states) {
    SelectionProblem rest;
    std::map<int, int> numbers;
    for (const auto& [count, variable] : left) {
      numbers.emplace(variable, numbers.size());
      rest.variables.push_back({costs_[variable], std::vector<double>(costs_[variable].size())});
    }
    for (auto& [ends, edge] : edges_) {
      edge.from = numbers[edge.from];
      edge.to = numbers[edge.to];
      rest.edges.push_back(std::move(edge));
    }
    const Assignment found = Solver(rest, 0).solve();
    for (const auto& [variable, number] : numbers) states[variable] = found[number];
  }

  std::vector<std::vector<double>> costs_;
  std::vector<std::set<int>> neighbours_;
  /// By their ends, the lower first.
  std::map<std::pair<int, int>, PricedEdge> edges_;
  /// In order, each with the edges that led from it then.
  std::vector<std::pair<int, std::vector<PricedEdge>>> eliminated_;
};

}  // namespace

Assignment solve_by_elimination(const SelectionProblem& problem, double price) {
  return Elimination(problem, price).solve();
}

}  // namespace tessera::detail
