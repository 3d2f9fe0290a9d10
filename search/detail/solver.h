#pragma once

#include <vector>

#include "tessera/search/detail/selection_problem.h"

namespace tessera::detail {

/// Sequential tree-reweighted message passing (Kolmogorov, 2006) gives a lower bound, and moves the
/// costs between neighbours until a greedy choice is nearly the best. A branch and bound with a
/// fixed budget then looks for better ones, and is exact on small problems.
///
/// For example, a has the costs (0, 1) and b has (5, 0), and differing costs 2. The message from b
/// to a is (2, 0): the least that b and the edge add to each state of a. With it a sees (2, 1) and
/// takes its second state, as it would not alone, and b follows.
class Solver {
 public:
  /// `problem` must outlive it. A byte costs `price` seconds.
  Solver(const SelectionProblem& problem, double price);

  /// The least of the seconds and the bytes' price.
  Assignment solve();
  /// The least seconds within `most_bytes` that it finds, or else `fitting`. It is quickest with
  /// the price at which the answer of `solve` just comes within them.
  Assignment solve_within(double most_bytes, const Assignment& fitting);

 private:
  /// An edge as one of its ends sees it.
  struct Arc {
    int other;
    /// The same edge among the arcs of `other`.
    int back;
    bool leads_to_earlier;
    const std::vector<int>* ports;
    /// A row for each own port.
    std::vector<float> seconds;
    /// From `other`, for each own port. Its least is 0.
    std::vector<float> message;
  };
  class BranchAndBound;

  void add_arcs(const SelectionProblem::Edge& edge);
  void choose_order();
  /// The variable's own costs with all messages to it.
  std::vector<double> beliefs(int variable) const;
  /// Sends to the earlier neighbours or to the later, and returns its share of the lower bound.
  double send(int variable, bool to_earlier);
  /// One pass each way. It returns the lower bound.
  double iterate();

  const SelectionProblem& problem_;
  double price_;
  std::vector<std::vector<Arc>> arcs_;
  /// The edges from a variable to itself, by state.
  std::vector<std::vector<double>> loops_;
  /// Each but the first of its part of the graph has an earlier neighbour, so that choices between
  /// equally good states agree.
  std::vector<int> order_;
  /// Of each variable, by the last `iterate`.
  std::vector<double> bounds_;
};

}  // namespace tessera::detail
