#pragma once

#include <numeric>

#include "tessera/search/detail/plan_writer.h"
#include "tessera/tessera.h"

#include "tests/support/dice.h"
#include "tests/support/testing.h"

namespace tessera::testing {

/// All that the search may choose from, for a test to choose in its own way.
struct OpenChoices {
  detail::SelectionProblem problem() const {
    return forecast.problem(detail::Recomputation::none, {0.3});
  }

  search::Plan plan_for(const detail::Assignment& states,
                        const detail::Forecast::Recomputed& recomputed) const {
    return detail::PlanData::wrap(
        write_plan(graph, outline, choices, states, recomputed, trial.dims, prices));
  }

  const detail::Trial& trial;
  const detail::ModelOutline& outline;
  const detail::StepGraph& graph;
  const detail::Choices& choices;
  const detail::Forecast& forecast;
  detail::Prices& prices;
};

inline void with_choices(const nn::Module& model, const search::Step& step,
                         const std::vector<MeshDim>& dims, const Hardware& hardware,
                         const std::function<void(const OpenChoices&)>& use) {
  int size = 1;
  for (const MeshDim& dim : dims) size *= static_cast<int>(dim.size);
  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  const search::Options options;
  const detail::Trial trial{model, step, options, hardware, size, dims, ranks};
  trial.run([&](const DeviceMesh& mesh) {
    const detail::ModelOutline outline(model);
    const detail::StepGraph graph = list_step(trial, outline, mesh);
    detail::Prices prices(hardware, mesh);
    const detail::Choices choices(graph, outline, trial, mesh, prices);
    const detail::Forecast forecast(graph, choices, static_cast<int>(outline.blocks.size()));
    use({trial, outline, graph, choices, forecast, prices});
  });
}

/// Calls `visit` for every assignment of a problem.
inline void for_all_assignments(const detail::SelectionProblem& problem,
                                const std::function<void(const detail::Assignment&)>& visit) {
  detail::Assignment states(problem.variables.size());
  for (size_t carry = 0; carry < states.size();) {
    visit(states);
    for (carry = 0;
         carry < states.size() && ++states[carry] == std::ssize(problem.variables[carry].seconds);
         ++carry)
      states[carry] = 0;
  }
}

/// Values from -1 to 1, and whole numbers below `extent`, that are the same on every rank.
inline Tensor drawn_values(const Shape& shape, uint64_t seed) {
  Dice dice(seed);
  std::vector<float> values(numel(shape));
  for (float& value : values) value = static_cast<float>(dice.below(2001) - 1000) / 1000;
  return Tensor::from(values, shape);
}

inline Tensor drawn_indices(const Shape& shape, int64_t extent, uint64_t seed) {
  Dice dice(seed);
  std::vector<int64_t> values(numel(shape));
  for (int64_t& value : values) value = dice.below(extent);
  return Tensor::from(values, shape);
}

/// Blocks of two layers with a residual connection, and a head.
struct ResidualMlp : nn::Module {
  struct Block : nn::Module {
    Block(int64_t width, int64_t hidden) : up(width, hidden), down(hidden, width) {
      add("up", up);
      add("down", down);
    }

    nn::Linear up;
    nn::Linear down;
  };

  ResidualMlp(int64_t width, int64_t hidden, int layers) : head(width, 3) {
    for (int i = 0; i < layers; ++i) blocks.emplace_back(width, hidden);
    add("blocks", blocks);
    add("head", head);
  }

  DTensor loss(const Tensor& rows) const {
    DTensor x = search::input(*this, "x", rows);
    for (const Block& block : blocks) x = x + block.down(gelu(block.up(x)));
    return mean(square(head(x)));
  }

  nn::ModuleList<Block> blocks;
  nn::Linear head;
};

}  // namespace tessera::testing
