#include "tessera/search/detail/selection_problem.h"

#include <algorithm>

namespace tessera::detail {

double SelectionProblem::seconds(const Assignment& states) const {
  double total = 0;
  for (size_t i = 0; i < variables.size(); ++i) total += variables[i].seconds[states[i]];
  for (const Edge& edge : edges) total += edge.seconds_of(states[edge.from], states[edge.to]);
  return total;
}

double SelectionProblem::bytes(const Assignment& states) const {
  double total = 0;
  for (size_t i = 0; i < variables.size(); ++i) total += variables[i].bytes[states[i]];
  return total;
}

SelectionProblem::Edge SelectionProblem::Edge::reversed() const {
  const size_t rows = seconds.size() / columns;
  Edge edge{
      to, from, to_ports, from_ports, static_cast<int>(rows), std::vector<float>(seconds.size())};
  for (size_t row = 0; row < rows; ++row) {
    for (int column = 0; column < columns; ++column)
      edge.seconds[column * rows + row] = seconds[row * columns + column];
  }
  return edge;
}

double least_by_column(std::span<const double> starts, std::span<const float> table,
                       std::span<float> out) {
  const size_t columns = out.size();
  const size_t best = std::ranges::min_element(starts) - starts.begin();
  std::ranges::copy(table.subspan(best * columns, columns), out.begin());
  const float largest = std::ranges::max(out);
  float* const least = out.data();
  for (size_t row = 0; row < starts.size(); ++row) {
    const auto start = static_cast<float>(starts[row] - starts[best]);
    if (start >= largest) continue;
    const float* const entries = &table[row * columns];
#pragma omp simd
    for (size_t i = 0; i < columns; ++i) {
      const float through = start + entries[i];
      const float so_far = least[i];
      least[i] = through < so_far ? through : so_far;
    }
  }
  return starts[best];
}

}  // namespace tessera::detail
