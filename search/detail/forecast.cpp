#include "tessera/search/detail/forecast.h"

#include <cmath>
#include <numeric>

namespace tessera::detail {
namespace {

constexpr std::array kRecomputations = {Recomputation::none, Recomputation::cheap_ops,
                                        Recomputation::all};

/// Only one op's working memory counts at the peak, but a sum is all that the solver can take. So
/// each counts as one of so many of its size in a block.
constexpr double kOpsAtPeak = 8;

size_t index_of(Recomputation recomputation) { return static_cast<size_t>(recomputation); }

double seconds_along(const Choices::Edge& edge, const std::vector<float> Choices::Moves::*way,
                     const Assignment& states) {
  const Choices::Moves& moves = *edge.moves;
  return (moves.*way)[static_cast<size_t>(moves.from_ports[states[edge.from]]) * moves.columns +
                      moves.to_ports[states[edge.to]]];
}

}  // namespace

double Forecast::Kept::bytes(const Strategy& strategy) const {
  if (part == Part::others) return strategy.saved_bytes;
  const Port& port = (part == Part::operand ? strategy.operands : strategy.results)[position];
  return static_cast<double>(port.value->local_elements) * bytes_per_element;
}

Forecast::Forecast(const StepGraph& graph, const Choices& choices, int blocks)
    : graph_(graph), choices_(choices), may_recompute_(blocks + 1) {
  order_.push_back(blocks);
  for (int node = 0; node < std::ssize(graph.nodes); ++node) {
    const int block = block_of(node);
    if (block == blocks || may_recompute_[block]) continue;
    may_recompute_[block] = true;
    order_.push_back(block);
  }
  // Backward starts in the last block, and would make all of it again at once.
  may_recompute_[block_of(static_cast<int>(graph.nodes.size()) - 1)] = false;
  for (const Recomputation recomputation : kRecomputations)
    schedules_[index_of(recomputation)] = schedule_for(recomputation);
}

int Forecast::block_of(int node) const {
  const int block = graph_.block_of(graph_.nodes[node]);
  return block < 0 ? static_cast<int>(may_recompute_.size()) - 1 : block;
}

/// From the last op to the first: an op runs again if it is recomputed and something that it makes
/// is needed. It then needs its operands. What is needed and not made again is kept.
Forecast::Schedule Forecast::schedule_for(Recomputation recomputation) const {
  using enum Kept::Part;
  const auto is_remade = [&](int number) {
    const StepGraph::Node& node = graph_.nodes[number];
    return recomputation != Recomputation::none && node.can_recompute &&
           may_recompute_[block_of(number)] &&
           (recomputation == Recomputation::all ||
            !graph_.call_of(node).op->parts().traits.is_costly());
  };
  Schedule schedule;
  std::vector<bool> is_needed(graph_.values.size());
  std::vector<std::vector<Kept>> holders(graph_.values.size());
  for (int number = static_cast<int>(graph_.nodes.size()); number-- > 0;) {
    const StepGraph::Node& node = graph_.nodes[number];
    const int block = block_of(number);
    const int variable = choices_.of_node[number];
    const bool runs_again =
        is_remade(number) &&
        (node.saves_others || !node.saved_results.empty() ||
         std::ranges::any_of(node.results, [&](int value) { return is_needed[value]; }));
    if (runs_again) schedule.variables.push_back({block, variable});
    if (!is_remade(number)) {
      if (node.kind == StepGraph::Node::Kind::op)
        schedule.kept.push_back({block, variable, others});
      for (const int i : node.saved_results)
        holders[node.results[i]].push_back({block, variable, result, i});
    }
    for (const int value : node.results) {
      if (is_needed[value] && choices_.edge_into_value[value] >= 0)
        schedule.edges.push_back({block, choices_.edge_into_value[value]});
    }
    for (int i = 0; i < std::ssize(node.operands); ++i) {
      const int value = node.operands[i];
      if (value < 0 || graph_.values[value].is_weight_view ||
          !(runs_again || node.saved_operands.contains(i)))
        continue;
      const int maker = graph_.values[value].node;
      if (block_of(maker) == block && is_remade(maker)) {
        is_needed[value] = true;
        schedule.edges.push_back({block, choices_.edges_into[number][i]});
      } else if (is_remade(number) && choices_.of_value[value] >= 0) {
        holders[value].push_back({block, choices_.of_value[value], result, 0});
      } else {
        holders[value].push_back({block, variable, operand, i});
      }
    }
  }
  for (size_t value = 0; value < holders.size(); ++value) {
    for (Kept kept : holders[value]) {
      kept.bytes_per_element = static_cast<double>(item_size(graph_.values[value].dtype)) /
                               static_cast<double>(holders[value].size());
      schedule.kept.push_back(kept);
    }
  }
  return schedule;
}

SelectionProblem Forecast::problem(Recomputation recomputation, Contention contention) const {
  const Schedule& schedule = schedules_[index_of(recomputation)];
  const double passes = graph_.micro_batches;
  // What only a running block holds counts once, as for a block of the mean size.
  const double once = 1 / static_cast<double>(std::max<size_t>(order_.size() - 1, 1));
  std::vector<int> variable_repeats(choices_.variables.size());
  for (const Repeated& repeated : schedule.variables) ++variable_repeats[repeated.index];
  std::vector<int> edge_repeats(choices_.edges.size());
  for (const Repeated& repeated : schedule.edges) ++edge_repeats[repeated.index];

  SelectionProblem problem;
  for (size_t i = 0; i < choices_.variables.size(); ++i) {
    const auto [strategies, count, is_pinned] = choices_.variables[i];
    SelectionProblem::Variable& variable = problem.variables.emplace_back();
    for (const Strategy& strategy : *strategies) {
      const Strategy::Storage& storage = strategy.storage;
      variable.seconds.push_back(
          passes *
              (strategy.forward_seconds * (count + variable_repeats[i]) +
               (strategy.backward_seconds + (contention.queued - 1) * strategy.waiting_seconds) *
                   count) +
          (storage.seconds + contention.exposed * storage.overlapped_seconds) * count);
      variable.bytes.push_back(
          (storage.resident_bytes + storage.gradient_bytes +
           once * (storage.gathered_bytes + strategy.working_bytes / kOpsAtPeak)) *
          count);
    }
  }
  // The blocks' terms are merged first, since each is priced for all strategies.
  std::map<std::tuple<int, Kept::Part, int, double>, double> weights;
  for (const Kept& kept : schedule.kept)
    weights[{kept.variable, kept.part, kept.position, kept.bytes_per_element}] += 1;
  for (const Kept& kept : schedules_[0].kept) {
    if (recomputation != Recomputation::none)
      weights[{kept.variable, kept.part, kept.position, kept.bytes_per_element}] += once;
  }
  for (const auto& [key, weight] : weights) {
    const auto [variable, part, position, bytes_per_element] = key;
    const Kept kept{0, variable, part, position, bytes_per_element};
    double* bytes = problem.variables[variable].bytes.data();
    for (const Strategy& strategy : *choices_.variables[variable].strategies)
      *bytes++ += weight * kept.bytes(strategy);
  }
  for (size_t i = 0; i < choices_.edges.size(); ++i) {
    const auto [from, to, moves, count] = choices_.edges[i];
    std::vector<float> seconds(moves->forward.size());
    const auto forward = static_cast<float>(contention.queued * passes * (count + edge_repeats[i]));
    const auto backward = static_cast<float>(contention.queued * passes * count);
    for (size_t j = 0; j < seconds.size(); ++j)
      seconds[j] = forward * moves->forward[j] + backward * moves->backward[j];
    problem.edges.push_back(
        {from, to, moves->from_ports, moves->to_ports, moves->columns, std::move(seconds)});
  }
  return problem;
}

Forecast::Costs Forecast::costs_of(const Assignment& states) const {
  const double passes = graph_.micro_batches;
  Costs costs;
  costs.forecast_ = this;
  costs.blocks_.resize(may_recompute_.size());
  for (int i = 0; i < std::ssize(choices_.variables); ++i) {
    const Strategy& strategy = choices_.strategy(i, states);
    const int count = choices_.variables[i].count;
    costs.seconds_ += (passes * (strategy.forward_seconds + strategy.backward_seconds) +
                       strategy.storage.seconds) *
                      count;
    costs.waiting_seconds_ += passes * strategy.waiting_seconds * count;
    costs.overlapped_seconds_ += strategy.storage.overlapped_seconds * count;
    costs.resident_bytes_ += strategy.storage.resident_bytes * count;
  }
  for (const Choices::Edge& edge : choices_.edges) {
    const double seconds = passes * edge.count *
                           (seconds_along(edge, &Choices::Moves::forward, states) +
                            seconds_along(edge, &Choices::Moves::backward, states));
    costs.seconds_ += seconds;
    costs.waiting_seconds_ += seconds;
  }
  for (int node = 0; node < std::ssize(graph_.nodes); ++node) {
    const Strategy& strategy = choices_.strategy(choices_.of_node[node], states);
    const Strategy::Storage& storage = strategy.storage;
    double& working = costs.blocks_[block_of(node)].working_bytes;
    working = std::max(working, strategy.working_bytes);
    // From the second micro-batch on, the gradients are there all the time.
    (passes > 1 ? costs.resident_bytes_ : costs.blocks_[block_of(node)].gradient_bytes) +=
        storage.gradient_bytes;
    costs.blocks_[block_of(node)].gathered_bytes += storage.gathered_bytes;
  }
  for (size_t way = 0; way < schedules_.size(); ++way) {
    for (const Kept& kept : schedules_[way].kept)
      costs.blocks_[kept.block].kept_bytes[way] +=
          kept.bytes(choices_.strategy(kept.variable, states));
    for (const auto [block, variable] : schedules_[way].variables)
      costs.blocks_[block].added_seconds[way] +=
          passes * choices_.strategy(variable, states).forward_seconds;
    for (const auto [block, edge] : schedules_[way].edges)
      costs.blocks_[block].added_seconds[way] +=
          passes * seconds_along(choices_.edges[edge], &Choices::Moves::forward, states);
  }
  costs.list_savings();
  return costs;
}

Forecast::Recomputed Forecast::everywhere(Recomputation recomputation) const {
  Recomputed recomputed;
  for (const bool may : may_recompute_)
    recomputed.push_back(may ? recomputation : Recomputation::none);
  return recomputed;
}

double Forecast::Costs::seconds(const Recomputed& recomputed, Contention contention) const {
  double total = seconds_ + contention.exposed * overlapped_seconds_ +
                 (contention.queued - 1) * waiting_seconds_;
  for (size_t i = 0; i < blocks_.size(); ++i)
    total += blocks_[i].added_seconds[index_of(recomputed[i])];
  return total;
}

/// In a block's backward, a rank holds what the earlier ones have kept, all of this one, and the
/// gradients from it on. Much of an op's working memory is among those already.
double Forecast::Costs::peak_bytes(const Recomputed& recomputed) const {
  double held = resident_bytes_;
  for (const Block& block : blocks_) held += block.gradient_bytes;
  double peak = held;
  for (const int number : forecast_->order_) {
    const Block& block = blocks_[number];
    peak =
        std::max(peak, held + block.kept_bytes[0] + block.gathered_bytes + block.working_bytes / 2);
    held += block.kept_bytes[index_of(recomputed[number])] - block.gradient_bytes;
  }
  return peak;
}

void Forecast::Costs::list_savings() {
  for (const int number : forecast_->order_) {
    const auto price = [&kept = blocks_[number].kept_bytes, &added = blocks_[number].added_seconds](
                           size_t from, size_t to) {
      return kept[to] < kept[from] ? (added[to] - added[from]) / (kept[from] - kept[to]) : HUGE_VAL;
    };
    const bool starts_cheap = price(0, 1) < HUGE_VAL && price(0, 1) <= price(0, 2);
    if (starts_cheap) savings_.push_back({price(0, 1), number, Recomputation::cheap_ops});
    const double of_all = price(starts_cheap ? 1 : 0, 2);
    if (of_all < HUGE_VAL)
      savings_.push_back(
          {std::max(of_all, starts_cheap ? price(0, 1) : 0), number, Recomputation::all});
  }
  // Of blocks that are alike, the earlier goes first, since it is held through all the later ones.
  std::ranges::stable_sort(savings_, {},
                           [](const Saving& saving) { return static_cast<float>(saving.price); });
}

Forecast::Recomputed Forecast::Costs::with_savings(int count) const {
  Recomputed recomputed(blocks_.size(), Recomputation::none);
  for (const Saving& saving : std::span(savings_).first(count))
    recomputed[saving.block] = saving.recomputation;
  return recomputed;
}

int Forecast::Costs::savings_within(double most_bytes) const {
  std::vector<int> counts(savings_.size());
  std::iota(counts.begin(), counts.end(), 0);
  const auto is_too_few = [&](int count) { return peak_bytes(with_savings(count)) > most_bytes; };
  return static_cast<int>(std::ranges::partition_point(counts, is_too_few) - counts.begin());
}

double Forecast::Costs::price_of_recomputing() const {
  double seconds = 0;
  double bytes = 0;
  for (const Block& block : blocks_) {
    seconds += block.added_seconds[2];
    bytes += block.kept_bytes[0] - block.kept_bytes[2];
  }
  return bytes > 0 ? seconds / bytes : 0;
}

}  // namespace tessera::detail
