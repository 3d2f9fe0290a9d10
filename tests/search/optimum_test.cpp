// The search against trying every assignment.

#include <cmath>
#include <deque>

#include "tessera/search/detail/elimination.h"
#include "tessera/search/detail/frontier.h"

#include "tests/search/support.h"

namespace tessera::testing {
namespace {

using detail::Assignment;
using detail::SelectionProblem;

/// Some are dense, so that elimination leaves a rest for the messages.
SelectionProblem draw_problem(Dice& dice) {
  SelectionProblem problem;
  const int count = 2 + dice.below(6);
  for (int i = 0; i < count; ++i) {
    SelectionProblem::Variable& variable = problem.variables.emplace_back();
    for (int states = 1 + dice.below(4); states > 0; --states) {
      variable.seconds.push_back(1 + dice.below(100));
      variable.bytes.push_back(dice.below(100));
    }
  }
  const auto draw_ports = [&](int variable, int ports) {
    std::vector<int> by_state(problem.variables[variable].seconds.size());
    for (int state = 0; state < std::ssize(by_state); ++state)
      by_state[state] = state < ports ? state : dice.below(ports);
    return by_state;
  };
  for (int edges = dice.below(3 * count); edges > 0; --edges) {
    const int from = dice.below(count);
    const int to = dice.below(count);
    const int rows = 1 + dice.below(std::ssize(problem.variables[from].seconds));
    const int columns = 1 + dice.below(std::ssize(problem.variables[to].seconds));
    std::vector<float> seconds(static_cast<size_t>(rows) * columns);
    for (float& entry : seconds) entry = static_cast<float>(dice.one_in(3) ? 0 : dice.below(150));
    problem.edges.push_back(
        {from, to, draw_ports(from, rows), draw_ports(to, columns), columns, seconds});
  }
  return problem;
}

/// Without a limit, and with one between the least memory and that of the fastest.
void check_against_all(const SelectionProblem& problem, Dice& dice, double tolerance) {
  std::vector<std::pair<double, double>> all;
  for_all_assignments(problem, [&](const Assignment& states) {
    const double seconds = problem.seconds(states);
    if (seconds < detail::kSecondsOfRefusal) all.emplace_back(seconds, problem.bytes(states));
  });
  const auto [fastest, its_bytes] = *std::min_element(all.begin(), all.end());
  CHECK_LE(problem.seconds(detail::solve_by_elimination(problem, 0)), fastest * (1 + tolerance));

  double least_bytes = its_bytes;
  for (const auto& [seconds, bytes] : all) least_bytes = std::min(least_bytes, bytes);
  const double limit = least_bytes + (its_bytes - least_bytes) * (1 + dice.below(9)) / 10 + 0.5;
  double best = HUGE_VAL;
  for (const auto& [seconds, bytes] : all) best = bytes <= limit ? std::min(best, seconds) : best;
  const detail::Frontier::Point found = detail::Frontier(problem).within(
      limit, [&](const Assignment& states) { return problem.bytes(states); });
  CHECK_LE(found.bytes, limit);
  CHECK_LE(found.seconds, best * (1 + tolerance));
}

/// Layers of drawn widths, activations and sums of two earlier values, in a drawn order.
struct DrawnGraph : nn::Module {
  DrawnGraph(Dice& dice, int steps) : rows(dice.pick<int64_t>({6, 64, 1000, 16384})) {
    std::vector<int64_t> widths = {draw_width(dice)};
    for (int i = 0; i < steps; ++i) {
      const int last = static_cast<int>(widths.size()) - 1;
      const int other = dice.below(last + 1);
      const int kind =
          i == 0 ? 0 : dice.below(widths[other] == widths[last] && other != last ? 6 : 4);
      int64_t width = widths[last];
      if (kind < 2) {
        if (!dice.one_in(3)) width = draw_width(dice);
        add("layer" + std::to_string(i),
            layers.emplace_back(widths[last], width, nn::LinearOptions{.bias = false}));
      }
      program.emplace_back(kind, other);
      widths.push_back(width);
    }
    first_width = widths[0];
  }

  static int64_t draw_width(Dice& dice) { return dice.pick<int64_t>({5, 64, 1000, 8192}); }

  DTensor loss() const {
    std::vector<DTensor> values = {search::input(
        *this, "x", Tensor::empty({rows, first_width}, DType::float32, Device::meta))};
    auto layer = layers.begin();
    for (const auto& [kind, other] : program) {
      const DTensor x = values.back();
      values.push_back(kind < 2    ? (*layer++)(x)
                       : kind == 2 ? tanh(x)
                       : kind == 3 ? softmax(x, -1)
                       : kind == 4 ? x + values[other]
                                   : x * values[other]);
    }
    return sum(values.back());
  }

  int64_t rows;
  int64_t first_width;
  std::deque<nn::Linear> layers;
  std::vector<std::pair<int, int>> program;
};

double assignments_of(const SelectionProblem& problem) {
  double count = 1;
  for (const SelectionProblem::Variable& variable : problem.variables)
    count *= static_cast<double>(variable.seconds.size());
  return count;
}

/// The largest graph that the seed gives with so many assignments or fewer.
void with_drawn_graph(uint64_t seed, double most_assignments,
                      const std::function<void(const OpenChoices&)>& use,
                      const std::function<void(const DrawnGraph&, const std::vector<MeshDim>&,
                                               const Hardware&)>& afterwards = {}) {
  bool is_done = false;
  for (int steps = 5; !is_done; --steps) {
    Dice dice(seed);
    Hardware hardware = load_hardware(dice.one_in(2) ? "h100" : "cpu");
    hardware.ranks_per_host = dice.pick<int>({2, 8});
    std::vector<MeshDim> dims = {{"a", dice.pick<int64_t>({2, 3, 4})}};
    if (dice.one_in(4) && most_assignments > 1e4 && steps > 0) dims.emplace_back("b", 2);
    const DrawnGraph model(dice, std::max(steps, 1));
    with_choices(
        model, [&] { return model.loss(); }, dims, hardware,
        [&](const OpenChoices& open) {
          is_done = assignments_of(open.problem()) <= most_assignments;
          if (is_done) use(open);
        });
    if (is_done && afterwards) afterwards(model, dims, hardware);
  }
}

}  // namespace

TEST_CASE("the solver finds the best of all assignments of drawn problems") {
  for (int seed = 0; seed < seed_count(200); ++seed) {
    CAPTURE(seed);
    Dice dice(seed);
    check_against_all(draw_problem(dice), dice, 0.01);
  }
}

TEST_CASE("on drawn graphs, the search is within 1% of the best of all assignments") {
  for (int seed = 0; seed < seed_count(200); ++seed) {
    CAPTURE(seed);
    Dice dice(seed);
    with_drawn_graph(
        seed, 2e4, [&](const OpenChoices& open) { check_against_all(open.problem(), dice, 0.01); });
  }
}

TEST_CASE("on drawn graphs, find_plan is within 1% of the best dry run of all assignments" *
          doctest::skip()) {
  for (int seed = 0; seed < 200; ++seed) {
    CAPTURE(seed);
    double least = HUGE_VAL;
    std::optional<search::Plan> best;
    const auto try_all = [&](const OpenChoices& open) {
      for_all_assignments(open.problem(), [&](const Assignment& states) {
        const search::Plan plan =
            open.plan_for(states, open.forecast.everywhere(detail::Recomputation::none));
        const double seconds = open.trial.judge(plan, 1).step.seconds();
        if (seconds < least) best = plan;
        least = std::min(least, seconds);
      });
    };
    const auto compare = [&](const DrawnGraph& model, const std::vector<MeshDim>& dims,
                             const Hardware& hardware) {
      int ranks = 1;
      for (const MeshDim& dim : dims) ranks *= static_cast<int>(dim.size);
      std::optional<search::Plan> found;
      dry_run(ranks, [&](World& world) {
        found = search::find_plan(model, [&] { return model.loss(); }, DeviceMesh(world, dims),
                                  {.hardware = hardware});
      });
      CHECK_MESSAGE(found->step_seconds() <= 1.01 * least, to_json(*found), "is slower than ",
                    least, " s of\n", to_json(*best));
    };
    with_drawn_graph(seed, 5000, try_all, compare);
  }
}

}  // namespace tessera::testing
