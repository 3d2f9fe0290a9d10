#include "tessera/search/detail/step_graph.h"

#include <unordered_map>

#include "tessera/base/detail/events.h"
#include "tessera/base/detail/format.h"
#include "tessera/dtensor/detail/recipe.h"
#include "tessera/dtensor/distribute.h"
#include "tessera/dtensor/grad_mode.h"
#include "tessera/search/detail/saved_tensors.h"

namespace tessera::detail {
namespace {

using Kind = StepGraph::Node::Kind;

/// A dim belongs with the first operand's dim at its own place, or else with the only one of its
/// extent. A sum may be pending on the first operand. The op only ever runs as it is written, so
/// a wrong guess costs no more than a strategy.
Rule guessed_rule(const std::vector<Shape>& shapes, std::span<const DTensor> results) {
  Rule rule;
  const Shape& first = shapes[0];
  const Rule::Term own = rule.free(first);
  const auto term_for = [&](const Shape& shape) {
    Rule::Term term;
    Dims taken;
    for (int dim = 0; dim < shape.size(); ++dim) {
      const bool is_in_place = shape.size() == first.size() && shape[dim] == first[dim];
      const int like = is_in_place                                  ? dim
                       : std::ranges::count(first, shape[dim]) == 1 ? first.find(shape[dim])
                                                                    : -1;
      term.push_back(like < 0 || taken.contains(like) ? rule.whole(shape[dim]) : own[like]);
      taken.push_back(like);
    }
    return term;
  };
  for (const Shape& shape : shapes) rule.operand(term_for(shape));
  for (const DTensor& y : results) rule.result(term_for(y.shape()), y.dtype());
  return rule.linear_in({0});
}

class StepLister final : public Steering {
 public:
  StepLister(const ModelOutline& outline, const DeviceMesh& mesh, StepGraph& graph)
      : Steering(outline, mesh), graph_(graph), of_anchor_(anchors().size(), -1) {}

  void finish() {
    graph_.anchors = anchors();
    is_listing_ = false;
  }

 private:
  /// An input that comes again starts another micro-batch. A pass without gradients, such as one
  /// that only counts, gives way to the next.
  DTensor place(const Tensor& whole, const Position& given) override {
    of_anchor_.resize(anchors().size(), -1);
    if (of_anchor_[given.anchor] >= 0 && !has_gradients_) {
      graph_.nodes.clear();
      graph_.values.clear();
      std::ranges::fill(of_anchor_, -1);
    }
    const DTensor x =
        distribute_tensor(whole, mesh(), Placements(mesh().ndim()), {.from_own_copy = true});
    Position position = given;
    if (of_anchor_[given.anchor] >= 0) {
      is_listing_ = false;
      graph_.micro_batches = std::max(graph_.micro_batches, ++repeats_[given.anchor] + 1);
    } else if (is_listing_) {
      position.value = add_source(Kind::input, given.anchor, x);
    }
    set_position(x, position);
    return x;
  }

  void follow(const DTensor& x, const DTensor& moved, const Position& given) override {
    Position position = given;
    const int source = lists() ? value_of(x) : -1;
    if (source >= 0) {
      add_node({.kind = Kind::redistribution,
                .anchor = position.anchor,
                .operands = {source},
                .target = moved.layout()},
               {&moved, 1});
      position.value = graph_.nodes.back().results[0];
    }
    set_position(moved, position);
  }

  std::vector<DTensor> run(const OpCall& call, const Position& given) override {
    Position position = given;
    std::vector<DTensor> results;
    if (!lists()) {
      call.op.apply(call.operands, call.attributes, &results, call.in_place);
      for (const DTensor& y : results) set_position(y, position);
      return results;
    }
    Recording& recording = RankContext::current().state<Recording>();
    StepGraph::Node node{.kind = Kind::op,
                         .anchor = position.anchor,
                         .name = name_of(position, call.op.parts().name),
                         .can_recompute = is_grad_enabled() && !call.in_place && !recording.saver};
    for (const DTensor* x : call.operands) node.operands.push_back(value_of(*x));
    // What the program recomputes by itself counts as not saved.
    SavedTensors saved;
    {
      const Scoped saving(recording.saver, recording.saver ? recording.saver : saved.saver());
      call.op.apply(call.operands, call.attributes, &results, call.in_place);
    }
    for (int i = 0; i < call.operands.size(); ++i) {
      if (saved.take(*call.operands[i])) node.saved_operands.push_back(i);
    }
    for (int i = 0; i < std::ssize(results); ++i) {
      if (saved.take(results[i])) node.saved_results.push_back(i);
    }
    node.saves_others = saved.bytes_left() > 0;
    node.call = call_for(call, node.operands, results);
    const OpTraits::Role role = call.op.parts().traits.role;
    const bool is_weight_view = (role == OpTraits::Role::view || role == OpTraits::Role::cast) &&
                                node.operands[0] >= 0 &&
                                graph_.values[node.operands[0]].is_weight_view;
    add_node(std::move(node), results, is_weight_view);
    for (size_t i = 0; i < results.size(); ++i) {
      // Kernels read the values of such a tensor even in a dry run, so it is passed as it is.
      const bool has_values = state_of(results[i]).shard.device() != Device::meta;
      position.value = has_values ? -1 : graph_.nodes.back().results[i];
      set_position(results[i], position);
    }
    return results;
  }

  bool lists() const {
    return is_listing_ && !RankContext::current().state<Recording>().recomputes;
  }

  int value_of(const DTensor& x) {
    const Position* position = position_of(x);
    if (position == nullptr) return -1;
    if (position->value >= 0 || !position->is_weight || !position->counts.empty()) {
      const bool is_current =
          position->value < std::ssize(graph_.values) &&
          (position->value < 0 || graph_.values[position->value].shape == x.shape());
      return is_current ? position->value : -1;
    }
    if (of_anchor_[position->anchor] < 0) add_source(Kind::parameter, position->anchor, x);
    return of_anchor_[position->anchor];
  }

  int add_source(Kind kind, int anchor, const DTensor& x) {
    add_node({.kind = kind, .anchor = anchor, .name = anchors()[anchor].name}, {&x, 1},
             kind == Kind::parameter);
    return of_anchor_[anchor] = graph_.nodes.back().results[0];
  }

  void add_node(StepGraph::Node node, std::span<const DTensor> results,
                bool is_weight_view = false) {
    const auto number = static_cast<int>(graph_.nodes.size());
    for (int i = 0; i < std::ssize(node.operands); ++i) {
      if (node.operands[i] >= 0) graph_.values[node.operands[i]].uses.push_back({number, i});
    }
    for (const DTensor& y : results) {
      graph_.values.push_back({number, static_cast<int>(node.results.size()), y.shape(), y.dtype(),
                               y.needs_grad(), is_weight_view});
      node.results.push_back(static_cast<int>(graph_.values.size()) - 1);
      has_gradients_ = has_gradients_ || y.needs_grad();
    }
    graph_.nodes.push_back(std::move(node));
  }

  int call_for(const OpCall& call, const std::vector<int>& values,
               std::span<const DTensor> results) {
    const AnyOp::Parts& parts = call.op.parts();
    Signature signature{.op = parts.name};
    std::string key = text("{} ", static_cast<const void*>(&call.op));
    AttributeWriter writer(signature.attributes, &key);
    call.op.describe(call.attributes, writer);
    std::vector<StepGraph::Call::Operand> operands;
    for (int i = 0; i < call.operands.size(); ++i) {
      const DTensor& x = *call.operands[i];
      const bool needs_grad =
          x.needs_grad() && is_grad_enabled() && i != parts.traits.layout_operand;
      const bool is_weight = values[i] >= 0 && graph_.values[values[i]].is_weight_view;
      operands.push_back(
          {x.shape(), x.dtype(), needs_grad, is_weight, values[i] < 0 ? x.detach() : DTensor()});
      if (values[i] < 0) state_of(operands.back().constant).site = nullptr;
      key += text(" {}{}{}{} {}", x.dtype(), x.shape(), needs_grad, is_weight,
                  values[i] < 0 ? x.layout().hash() : 0);
      signature.shapes.push_back(x.shape());
      signature.dtypes.push_back(x.dtype());
    }
    const auto [known, is_new] = calls_.try_emplace(key, graph_.calls.size());
    if (is_new) {
      graph_.calls.push_back(
          {call.op.shared_from_this(), call.op.copy(call.attributes), std::move(operands),
           parts.rule ? parts.rule(signature) : guessed_rule(signature.shapes, results)});
    }
    return known->second;
  }

  StepGraph& graph_;
  /// The value of each parameter and input, or -1 before its use.
  std::vector<int> of_anchor_;
  std::unordered_map<int, int> repeats_;
  std::unordered_map<std::string, int> calls_;
  bool is_listing_ = true;
  bool has_gradients_ = false;
};

/// The bytes that optimizers report as their state, when they are made and after each step.
struct OptimizerBytes final : EventSink {
  void on_use(const UseEvent& use) override {
    if (use.use == UseEvent::Use::optimizer) blocks[use.block] = use.bytes;
  }
  int64_t take() {
    int64_t total = 0;
    for (const auto& [block, bytes] : std::exchange(blocks, {})) total += bytes;
    return total;
  }

  std::unordered_map<const void*, int64_t> blocks;
};

}  // namespace

bool StepGraph::is_layout_only(Use use) const {
  const Node& node = nodes[use.node];
  return node.call >= 0 && call_of(node).op->parts().traits.layout_operand == use.operand;
}

StepGraph list_step(const Trial& trial, const ModelOutline& outline, const DeviceMesh& mesh) {
  StepGraph graph;
  OptimizerBytes optimizer;
  const std::function<void()> end_step = trial.start_training(mesh);
  const int64_t at_first = optimizer.take();
  const auto lister = std::make_shared<StepLister>(outline, mesh, graph);
  lister->attach(trial.model, outline);
  {
    const Scoped<bool> listing(RankContext::current().state<Recording>().lists_ops, true);
    trial.take_gradients();
  }
  lister->finish();
  end_step();
  graph.grows_in_first_step = optimizer.take() > at_first;
  if (graph.calls.empty()) {
    fail(
        "find_plan: the step runs no op on a parameter of the model or on an input; pass the model "
        "that it runs");
  }
  return graph;
}

}  // namespace tessera::detail
