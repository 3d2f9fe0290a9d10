#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace tessera::detail {

/// Of what must not be chosen. It is far above the time of any step.
constexpr double kSecondsOfRefusal = 1e8;

/// A state for each variable.
using Assignment = std::vector<int>;

/// Choose a state for each variable, so that the seconds of the states and of the edges between
/// them are least, within a limit on the states' bytes.
struct SelectionProblem {
  struct Variable {
    std::vector<double> seconds;
    std::vector<double> bytes;
  };

  /// Many states look the same to a neighbour, so edges are priced by ports, which group them.
  struct Edge {
    int from;
    int to;
    /// By state.
    std::vector<int> from_ports;
    std::vector<int> to_ports;
    /// A row for each port of `from`. None is below zero.
    int columns;
    std::vector<float> seconds;

    /// The same from the other end.
    Edge reversed() const;
    double seconds_of(int from_state, int to_state) const {
      return seconds[static_cast<size_t>(from_ports[from_state]) * columns + to_ports[to_state]];
    }
  };

  double seconds(const Assignment& states) const;
  double bytes(const Assignment& states) const;

  std::vector<Variable> variables;
  std::vector<Edge> edges;
};

/// For each column of `table`, the least over its rows of the entry plus the row's start. It goes
/// to `out` less the least start, which is returned. No entry is below zero.
double least_by_column(std::span<const double> starts, std::span<const float> table,
                       std::span<float> out);

}  // namespace tessera::detail
