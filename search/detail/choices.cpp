#include "tessera/search/detail/choices.h"

#include <array>
#include <set>

#include "tessera/base/detail/format.h"
#include "tessera/nn/detail/sharded_storage.h"
#include "tessera/search/detail/name_ranges.h"
#include "tessera/search/detail/parameter_strategies.h"

namespace tessera::detail {
namespace {

/// So that of two equally quick plans, the one with fewer redistributions wins.
constexpr double kSecondsOfAnyMove = 1e-8;

/// A dry run does not count the copying of inputs, so that only decides between near ties.
constexpr double kWeightOfInputs = 0.01;

/// The distinct ports at one end of an edge, and each strategy's among them.
std::pair<std::vector<Port>, std::vector<int>> ports_of(const Strategies& strategies,
                                                        std::vector<Port> Strategy::*side,
                                                        int position) {
  std::map<std::tuple<const void*, const void*, bool>, int> numbers;
  std::pair<std::vector<Port>, std::vector<int>> ports;
  for (const Strategy& strategy : strategies) {
    const Port& port = (strategy.*side)[position];
    const auto [known, is_new] =
        numbers.try_emplace({port.value, port.gradient, port.needs_leaf}, numbers.size());
    if (is_new) ports.first.push_back(port);
    ports.second.push_back(known->second);
  }
  return ports;
}

}  // namespace

class Choices::Builder {
 public:
  Builder(Choices& choices, const StepGraph& graph, const ModelOutline& outline, const Trial& trial,
          const DeviceMesh& mesh, Prices& prices)
      : choices_(choices),
        graph_(graph),
        outline_(outline),
        pins_(trial.options.pins),
        is_pin_used_(pins_.size()),
        on_progress_(trial.on_progress),
        mesh_shape_(mesh.shape()),
        prices_(prices),
        axes_(graph, mesh_shape_),
        of_ops_(graph, axes_, trial.hardware, mesh, prices) {}

  void build() {
    for (const search::Pin& pin : pins_)
      patterns_.push_back(without_ranges(pin.pattern, kMostPlanNames));
    choices_.of_node.resize(graph_.nodes.size());
    // A parameter's strategies depend on those of its ops.
    for (const bool parameters : {false, true}) {
      for (int i = 0; i < std::ssize(graph_.nodes); ++i) {
        on_progress_();
        if ((graph_.nodes[i].kind == Kind::parameter) == parameters)
          choices_.of_node[i] = variable_for(i);
      }
    }
    add_shared_results();
    for (int i = 0; i < std::ssize(graph_.nodes); ++i) {
      std::vector<int>& edges = choices_.edges_into.emplace_back();
      for (const int value : graph_.nodes[i].operands)
        edges.push_back(value < 0 ? -1 : edge_for(value, {i, static_cast<int>(edges.size())}));
    }
    if (const auto unused = std::ranges::find(is_pin_used_, false); unused != is_pin_used_.end()) {
      fail(
          "find_plan: the pin \"{}\" fits nothing that the step uses; its names are such as \"{}\" "
          "and \"{}\"",
          pins_[unused - is_pin_used_.begin()].pattern,
          graph_.anchors[graph_.nodes.back().anchor].name,
          std::ranges::find(graph_.nodes, Kind::op, &StepGraph::Node::kind)->name);
    }
  }

 private:
  using Kind = StepGraph::Node::Kind;
  /// Beside other operands, the engine takes a slice without copying it.
  enum class Moving : uint8_t { priced, beside_others, only_slices, free };

  /// The layout that a pin gives the node's first result, if any.
  std::optional<Layout> pinned(const StepGraph::Node& node) {
    std::optional<Layout> layout;
    for (size_t i = 0; i < pins_.size() && !node.name.empty(); ++i) {
      const auto fits = [&](const std::string& pattern) { return nn::matches(pattern, node.name); };
      if (std::ranges::none_of(patterns_[i], fits)) continue;
      is_pin_used_[i] = true;
      const std::string source = text("find_plan: the pin of \"{}\"", node.name);
      const Layout own(graph_.values[node.results[0]].shape, mesh_shape_, pins_[i].placements,
                       source);
      if (!own.pending().empty())
        fail("{} is {}; pin cuts and replicas only", source, own.placements());
      if (layout && layout != own)
        fail("{} is both {} and {}; keep one", source, layout->placements(), own.placements());
      layout = own;
    }
    return layout;
  }

  /// The strategies under `key`, which are made once.
  const Strategies* remembered(const std::string& key, const std::function<Strategies()>& make) {
    const auto [known, is_new] = remembered_.try_emplace(key);
    if (is_new) known->second = &choices_.strategies_.emplace_back(make());
    return known->second;
  }

  int variable_with(const std::string& place, const Strategies* strategies) {
    const auto [known, is_new] =
        variables_.try_emplace({place, strategies}, choices_.variables.size());
    if (is_new) choices_.variables.push_back({strategies});
    ++choices_.variables[known->second].count;
    return known->second;
  }

  int variable_for(int number) {
    const StepGraph::Node& node = graph_.nodes[number];
    const Steering::Anchor& anchor = graph_.anchors[node.anchor];
    const std::string& pattern =
        anchor.block < 0 ? anchor.name : outline_.parameters[node.anchor].pattern;
    const Strategies* strategies = node.kind == Kind::op               ? of_op(number)
                                   : node.kind == Kind::redistribution ? of_redistribution(node)
                                                                       : of_source(node);
    const std::optional<Layout> pin = pinned(node);
    const std::string op = node.name.empty() ? "" : node.name.substr(anchor.name.size());
    return variable_with(text("{}{} {}", pattern, op, pin ? pin->hash() : 0), strategies);
  }

  /// `strategy` once for each way in which a gradient may pass through it unreduced.
  void add_passing(Strategies& all, Strategy strategy, bool has_gradient) {
    const Layout operand = strategy.operands[0].value->layout;
    const Layout result = strategy.results[0].value->layout;
    if (!has_gradient) return all.push_back(std::move(strategy));
    for (const Layout& gradient : with_any_sums(result)) {
      if (!(gradient.pending().dims & operand.cut_dims()).empty()) continue;
      strategy.operands[0].gradient = &prices_.know(operand.with_pending(gradient.pending()));
      for (Port& port : strategy.results) {
        const Layout& own = port.value->layout;
        port.gradient = &prices_.know(own.with_pending({gradient.pending().dims - own.cut_dims()}));
      }
      all.push_back(strategy);
    }
  }

  const Strategies* of_op(int number) {
    const Strategies& measured = of_ops_.of(number);
    const StepGraph::Value& result = graph_.values[graph_.nodes[number].results[0]];
    return remembered(text("op {}", static_cast<const void*>(&measured)), [&] {
      if (!result.is_weight_view) return measured;
      Strategies all;
      for (const Strategy& strategy : measured) add_passing(all, strategy, result.needs_grad);
      return all;
    });
  }

  const Strategies* of_redistribution(const StepGraph::Node& node) {
    const bool has_gradient = graph_.values[node.results[0]].needs_grad;
    const Port port{&prices_.know(node.target)};
    return remembered(text("redistribution {} {}", node.target.hash(), has_gradient), [&] {
      Strategies all;
      add_passing(all, {{port}, {port}}, has_gradient);
      return all;
    });
  }

  const Strategies* of_source(const StepGraph::Node& node) {
    const int number = node.results[0];
    const StepGraph::Value& value = graph_.values[number];
    const std::optional<Layout> pin = pinned(node);
    std::string key = text("source {} {}", value.dtype, pin ? pin->hash() : 0);
    for (int dim = 0; dim < value.shape.size(); ++dim)
      key += text(" {}", axes_.of_dim(number, dim));
    const auto layouts = [&] {
      return pin ? std::vector{*pin} : layouts_of_value(graph_, axes_, number, mesh_shape_);
    };
    if (node.kind == Kind::input) {
      return remembered(key, [&] {
        Strategies all;
        for (const Layout& layout : layouts()) {
          // A rank copies its share to the device, and holds it through the step.
          const Prices::Known& own = prices_.know(layout);
          const auto bytes = static_cast<double>(own.local_elements * item_size(value.dtype));
          all.push_back({.results = {{&own}},
                         .forward_seconds = prices_.pass_over(2 * bytes) * kWeightOfInputs,
                         .storage = {.resident_bytes = bytes}});
        }
        return all;
      });
    }
    const ModelOutline::Parameter& named = outline_.parameters[node.anchor];
    const auto takes_rows = [&](StepGraph::Use use) { return first_port(use).needs_leaf; };
    const auto first = std::ranges::find(graph_.nodes, Kind::parameter, &StepGraph::Node::kind);
    const ParameterUse use{
        .named = named,
        .dtype = value.dtype,
        .share_of_block =
            static_cast<double>(std::max<int64_t>(numel(value.shape), 1)) /
            static_cast<double>(std::max<int64_t>(outline_.blocks[named.block].elements, 1)),
        .has_gradient = value.needs_grad,
        .has_row_gradient = std::ranges::all_of(value.uses, takes_rows),
        .is_saved = is_saved(value),
        .comes_first = graph_.block_of(*first) == named.block,
        .may_shard = !pin && can_shard(named.parameter) && !named.parameter.is_quantized(),
        .micro_batches = graph_.micro_batches};
    key += text(" {} {} {} {} {} {} {}", use.share_of_block, use.has_gradient, use.has_row_gradient,
                use.is_saved, use.comes_first, use.may_shard, named.role.expert_dim == 0);
    return remembered(key, [&] { return parameter_strategies(use, layouts(), prices_); });
  }

  const Strategies& strategies_of(int variable) const {
    return *choices_.variables[variable].strategies;
  }
  const Port& first_port(StepGraph::Use use) const {
    return strategies_of(choices_.of_node[use.node])[0].operands[use.operand];
  }

  bool is_saved_by(StepGraph::Use use) const {
    const StepGraph::Node& node = graph_.nodes[use.node];
    const StepGraph::Value& result = graph_.values[node.results[0]];
    return node.saved_operands.contains(use.operand) || (result.is_weight_view && is_saved(result));
  }
  bool is_saved(const StepGraph::Value& value) const {
    return std::ranges::any_of(value.uses, [&](StepGraph::Use use) { return is_saved_by(use); });
  }

  /// A result of one variable, with all the ops that use it in any block.
  struct SharedResult {
    std::vector<int> values;
    std::set<std::pair<int, int>> users;
    int most_users = 0;
    int most_gradients = 0;
  };

  void add_shared_results() {
    choices_.of_value.assign(graph_.values.size(), -1);
    choices_.edge_into_value = choices_.of_value;
    std::map<std::pair<int, int>, SharedResult> results;
    for (int i = 0; i < std::ssize(graph_.values); ++i) {
      const StepGraph::Value& value = graph_.values[i];
      const StepGraph::Node& node = graph_.nodes[value.node];
      if (node.kind != Kind::op) continue;
      SharedResult& result = results[{choices_.of_node[value.node], value.result}];
      result.values.push_back(i);
      int users = 0;
      int gradients = 0;
      for (const StepGraph::Use use : value.uses) {
        if (graph_.is_layout_only(use)) continue;
        result.users.emplace(choices_.of_node[use.node], use.operand);
        ++users;
        gradients += first_port(use).gradient != nullptr ? 1 : 0;
      }
      result.most_users = std::max(result.most_users, users);
      result.most_gradients = std::max(result.most_gradients, gradients);
    }
    for (const auto& [place, result] : results) {
      const StepGraph::Value& value = graph_.values[result.values[0]];
      const std::optional<Layout> pin =
          value.result == 0 ? pinned(graph_.nodes[value.node]) : std::nullopt;
      if (!pin && result.most_users < 2) continue;
      const Strategies* strategies = of_shared_result(result, value.dtype, pin);
      for (const int number : result.values) {
        const int own = choices_.of_value[number] =
            variable_with(text("{} {}", place.first, place.second), strategies);
        choices_.variables[own].is_pinned = pin.has_value();
        choices_.edge_into_value[number] =
            edge_between(place.first, place.second, own, 0, value.dtype, Moving::priced);
      }
    }
  }

  const Strategies* of_shared_result(const SharedResult& result, DType dtype,
                                     const std::optional<Layout>& pin) {
    std::set<std::string> users;
    for (const auto& [variable, operand] : result.users)
      users.insert(text("{} {}", static_cast<const void*>(&strategies_of(variable)), operand));
    const std::string key = text("shared {} {} {} {}", join(users), result.most_gradients, dtype,
                                 pin ? pin->hash() : 0);
    return remembered(key, [&] {
      const bool has_gradient = result.most_gradients > 0;
      Strategies all;
      if (pin) add_passing(all, {{{&prices_.know(*pin)}}, {{&prices_.know(*pin)}}}, has_gradient);
      std::set<std::pair<const void*, const void*>> seen;
      for (const auto& [variable, operand] : result.users) {
        for (const Strategy& strategy : strategies_of(variable)) {
          Port port{strategy.operands[operand].value, strategy.operands[operand].gradient};
          if (has_gradient && !port.gradient)
            port.gradient = &prices_.know(port.value->layout.reduced());
          if (!pin && seen.emplace(port.value, port.gradient).second)
            all.push_back({{port}, {port}});
        }
      }
      for (Strategy& strategy : all) {
        const int64_t elements = has_gradient ? strategy.results[0].gradient->local_elements : 0;
        strategy.backward_seconds =
            std::max(result.most_gradients - 1, 0) *
            prices_.kernel(3 * static_cast<double>(elements * item_size(dtype)));
      }
      return all;
    });
  }

  int edge_for(int number, StepGraph::Use use) {
    const StepGraph::Value& value = graph_.values[number];
    const int shared = choices_.of_value[number];
    // An op that only passes a layout on gets another for free, but a target must keep its own.
    const StepGraph::Node& user = graph_.nodes[use.node];
    const bool is_free = graph_.is_layout_only(use) && user.operands.size() == 1;
    // A weight's copy in another layout would stay until backward, which sharded storage avoids.
    const bool is_kept_weight = value.is_weight_view && user.kind == Kind::op && is_saved_by(use) &&
                                !pinned(graph_.nodes[value.node]);
    const Moving moving = is_free                    ? Moving::free
                          : is_kept_weight           ? Moving::only_slices
                          : user.operands.size() > 1 ? Moving::beside_others
                                                     : Moving::priced;
    return edge_between(shared >= 0 ? shared : choices_.of_node[value.node],
                        shared >= 0 ? 0 : value.result, choices_.of_node[use.node], use.operand,
                        value.dtype, moving);
  }

  int edge_between(int from, int result, int to, int operand, DType dtype, Moving moving) {
    const auto [known, is_new] =
        edges_.try_emplace({from, result, to, operand}, choices_.edges.size());
    if (is_new) {
      const Moves*& moves =
          moves_[{&strategies_of(from), result, &strategies_of(to), operand, moving}];
      if (moves == nullptr) {
        moves = &choices_.moves_.emplace_back(
            price_moves(strategies_of(from), result, strategies_of(to), operand, dtype, moving));
      }
      choices_.edges.push_back({from, to, moves});
    }
    ++choices_.edges[known->second].count;
    return known->second;
  }

  Moves price_moves(const Strategies& from, int result, const Strategies& to, int operand,
                    DType dtype, Moving moving) {
    auto [sources, from_ports] = ports_of(from, &Strategy::results, result);
    auto [targets, to_ports] = ports_of(to, &Strategy::operands, operand);
    Moves moves{
        std::move(from_ports), std::move(to_ports), static_cast<int>(targets.size()), {}, {}};
    for (const Port& source : sources) {
      for (const Port& target : targets) {
        const bool moves_value = source.value != target.value;
        const bool is_slice = prices_.only_slices(*source.value, *target.value);
        const bool is_refused =
            (moving == Moving::only_slices && !is_slice) || (target.needs_leaf && moves_value) ||
            !source.value->layout.pending().dims.contains(target.value->layout.pending().dims);
        const bool is_free = moving == Moving::free || (is_slice && moving != Moving::priced);
        const double forward =
            is_free ? 0 : prices_.redistribution(*source.value, *target.value, dtype);
        moves.forward.push_back(static_cast<float>(
            is_refused ? kSecondsOfRefusal : forward + (moves_value ? kSecondsOfAnyMove : 0)));
        const bool has_gradient = source.gradient != nullptr && target.gradient != nullptr;
        moves.backward.push_back(has_gradient ? static_cast<float>(prices_.redistribution(
                                                    *target.gradient, *source.gradient, dtype))
                                              : 0);
      }
    }
    return moves;
  }

  Choices& choices_;
  const StepGraph& graph_;
  const ModelOutline& outline_;
  const std::vector<search::Pin>& pins_;
  std::vector<std::vector<std::string>> patterns_;
  std::vector<bool> is_pin_used_;
  const std::function<void()>& on_progress_;
  Shape mesh_shape_;
  Prices& prices_;
  DimStructures axes_;
  OpStrategies of_ops_;
  std::map<std::string, const Strategies*> remembered_;
  std::map<std::pair<std::string, const Strategies*>, int> variables_;
  std::map<std::array<int, 4>, int> edges_;
  std::map<std::tuple<const Strategies*, int, const Strategies*, int, Moving>, const Moves*> moves_;
};

Choices::Choices(const StepGraph& graph, const ModelOutline& outline, const Trial& trial,
                 const DeviceMesh& mesh, Prices& prices) {
  Builder(*this, graph, outline, trial, mesh, prices).build();
}

}  // namespace tessera::detail
