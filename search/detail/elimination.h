#pragma once

#include "tessera/search/detail/selection_problem.h"

namespace tessera::detail {

/// The least of seconds + `price` * bytes.
///
/// A variable with one neighbour is folded into that one's costs, and one with two becomes an edge
/// between them, which holds its best state's cost for each pair of theirs. Both steps are exact.
/// They leave nothing of a chain, a tree or a residual block: in x -> f -> g -> add with x -> add,
/// f and g become a second edge from x to add, the two edges merge, and x has one neighbour left.
/// What does remain goes to the `Solver`.
Assignment solve_by_elimination(const SelectionProblem& problem, double price);

}  // namespace tessera::detail
