#include "tessera/placements/planner.h"

#include <array>
#include <ostream>
#include <unordered_map>

#include <boost/graph/adjacency_list.hpp>
#include <boost/graph/dijkstra_shortest_paths_no_color_map.hpp>

#include "tessera/base/detail/format.h"
#include "tessera/placements/detail/moves.h"

namespace tessera {
namespace {

using detail::Moves;
using Step = RedistributionStep;

struct Edge {
  Step step;
  double weight;
};
using Graph = boost::adjacency_list<boost::vecS, boost::vecS, boost::directedS, Layout, Edge>;

/// Added to each step, so that of two equal prices the shorter plan wins.
constexpr double kStepSeconds = 1e-13;
/// Beyond so many layouts only the greedy step is tried from each, which always reaches the goal.
constexpr size_t kMostExplored = 512;

/// Dijkstra over the layouts that the moves reach. Vertices and edges are numbered in the order of
/// their discovery, so ties break alike on every rank.
///
/// Take 1,000 bytes from [Partial, Partial] to replicas on a mesh [2, 4] whose dim 0 is slow. One
/// all-reduce brings a rank 1,750 bytes at the slow rate. A reduce-scatter along dim 1, an
/// all-reduce along dim 0 and an all-gather along dim 1 bring 750, 250 and 750, only the 250
/// slowly. So that path wins unless its two more latencies cost more.
std::vector<Step> cheapest_path(const Moves& moves, const Layout& source) {
  Graph graph;
  const auto hash = [](const Layout& layout) { return layout.hash(); };
  std::unordered_map<Layout, size_t, decltype(hash)> vertices;
  const auto vertex_of = [&](const Layout& layout) {
    const auto [at, is_new] = vertices.emplace(layout, vertices.size());
    if (is_new) add_vertex(layout, graph);
    return at->second;
  };
  vertex_of(source);
  for (size_t vertex = 0; vertex < vertices.size(); ++vertex) {
    const Layout layout = graph[vertex];
    if (layout == moves.goal()) continue;
    for (Step& step :
         vertex < kMostExplored ? moves.from(layout) : std::vector{moves.greedy(layout)}) {
      const size_t next = vertex_of(step.to);
      const double weight = step.seconds + kStepSeconds;
      add_edge(vertex, next, Edge{std::move(step), weight}, graph);
    }
  }

  std::vector<size_t> previous(vertices.size());
  boost::dijkstra_shortest_paths_no_color_map(
      graph, 0, boost::predecessor_map(previous.data()).weight_map(get(&Edge::weight, graph)));
  std::vector<Step> path;
  for (size_t at = vertices.at(moves.goal()); at != 0; at = previous[at]) {
    // Any two edges between the same layouts are the same step.
    path.insert(path.begin(), graph[edge(previous[at], at, graph).first].step);
  }
  return path;
}

}  // namespace

bool RedistributionPlan::communicates() const {
  return std::ranges::any_of(steps, [](const Step& step) { return !step.dims.empty(); });
}

double RedistributionPlan::bytes() const {
  double total = 0;
  for (const Step& step : steps) total += step.bytes;
  return total;
}

double RedistributionPlan::seconds() const {
  double total = 0;
  for (const Step& step : steps) total += step.seconds;
  return total;
}

RedistributionPlan plan_redistribution(const Layout& source, const Layout& target, DType dtype,
                                       const Links& links) {
  if (source.shape() != target.shape() || source.mesh_shape() != target.mesh_shape() ||
      links.size() != source.mesh_shape().size()) {
    detail::fail(
        "plan_redistribution: {} on a mesh {} and {} on a mesh {} need the same shapes, and one "
        "link for each mesh dim, not {}",
        source, source.mesh_shape(), target, target.mesh_shape(), links.size());
  }
  const Moves moves(source, target, dtype, links);
  if (moves.unreduced(source).empty()) return detail::direct_plan(source, target, dtype, links);
  return moves.finish(cheapest_path(moves, source));
}

RedistributionPlan detail::direct_plan(const Layout& source, const Layout& target, DType dtype,
                                       const Links& links) {
  if (source == target) return {};
  const Moves moves(source, target, dtype, links);
  std::vector<Step> path;
  for (Layout at = source; at != moves.goal(); at = path.back().to) {
    path.push_back(moves.greedy(at));
  }
  return moves.finish(std::move(path));
}

std::string_view to_string(RedistributionStep::Kind kind) {
  constexpr std::array<std::string_view, 6> kNames = {
      "slice", "make_partial", "all_gather", "all_to_all", "all_reduce", "reduce_scatter"};
  return kNames.at(static_cast<size_t>(kind));
}

std::string to_string(const RedistributionPlan& plan) {
  using detail::text;
  std::vector<std::string> lines;
  lines.reserve(plan.steps.size());
  for (const Step& step : plan.steps) {
    lines.push_back(step.dims.empty() ? text("{} to {}", step.kind, step.to.placements())
                                      : text("{} along {} to {}, {:.0f} bytes", step.kind,
                                             step.dims.list(), step.to.placements(), step.bytes));
  }
  return lines.empty() ? "nothing to do" : detail::join(lines, "; ");
}

std::ostream& operator<<(std::ostream& out, const RedistributionPlan& plan) {
  return out << to_string(plan);
}

}  // namespace tessera
