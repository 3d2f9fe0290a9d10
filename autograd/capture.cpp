#include "tessera/autograd/capture.h"

#include <atomic>
#include <unordered_map>

#include "tessera/autograd/detail/captured_graph.h"
#include "tessera/base/detail/events.h"
#include "tessera/base/detail/format.h"
#include "tessera/dtensor/detail/capturing.h"

namespace tessera::graph {
namespace {

using namespace detail;
using Kind = CapturedNode::Kind;

/// A tensor may still carry its value in an earlier capture, of any thread.
std::atomic<uint32_t> captures_begun = 0;

/// It is an event sink only so that modules keep their names up to date.
class Builder final : public Capture, EventSink {
 public:
  explicit Builder(const std::vector<DTensor>& inputs) : mesh_(inputs[0].mesh()) {
    for (int i = 0; i < std::ssize(inputs); ++i) {
      const DTensor& x = inputs[i];
      if (!x.is_leaf()) {
        fail("capture: input {} has a history, which backward would leave the graph by; detach it",
             i);
      }
      if (is_known(x))
        fail("capture: inputs {} and {} are one tensor; list it once", value_of(x).node, i);
      add_node({.kind = Kind::input}, "input", {}, {&x, 1});
      if (detail::Node* leaf = state_of(x).history.node.get()) {
        (*graph_)[i].hooks = leaf->results[0].hooks.size();
        leaf->results[0].captured = value_of(x);
        input_of_leaf_[leaf] = i;
      }
    }
  }

  CapturedValue use(std::string_view op, const DTensor& x) override {
    if (is_known(x)) return value_of(x);
    const bool is_replica = x.layout().cut_dims().empty() && x.layout().pending().empty();
    if (x.needs_grad() || !is_replica) {
      fail("capture: {} uses {}{}, which {} and so cannot be a constant; list it among the inputs",
           op, x.dtype(), x.layout(), x.needs_grad() ? "needs gradients" : "is not replicated");
    }
    const Tensor& shard = state_of(x).shard;
    const Tensor kept = shard.device() == Device::meta ? Tensor() : shard.to(Device::cpu);
    CapturedNode node{.kind = Kind::constant, .constant = kept};
    if (kept.defined() && kept.numel() == 1)
      node.description.attributes = text("value={}", kept.item<double>());
    add_node(std::move(node), "constant", {}, {&x, 1});
    return value_of(x);
  }

  void add(const AnyOp& op, const void* attributes, std::vector<CapturedValue> operands,
           std::span<const DTensor> results) override {
    CapturedNode node{.op = op.shared_from_this(), .attributes = op.copy(attributes)};
    Attributes of_rule;
    AttributeWriter writer(of_rule, &node.description.attributes);
    op.describe(attributes, writer);
    add_node(std::move(node), op.parts().name, operands, results);
  }

  void add_gradient(const detail::Node& leaf, const DTensor& grad, bool reduces) override {
    // Any other leaf was made inside, where nobody can read its gradient.
    const auto found = input_of_leaf_.find(&leaf);
    if (found == input_of_leaf_.end()) return;
    add_effect({.kind = Kind::add_to_grad, .input = found->second, .reduces = reduces},
               "add_to_grad", grad);
  }

  void refuse_constant(std::string_view what, const DTensor& x) const override {
    if (is_known(x) && (*graph_)[value_of(x).node].kind != Kind::constant) return;
    fail("capture: {}, {}{}, comes from outside and would be a constant; list it among the inputs",
         what, x.dtype(), x.shape());
  }

  std::shared_ptr<const CapturedGraph> finish(const std::vector<DTensor>& inputs,
                                              const std::vector<DTensor>& outputs) {
    for (int i = 0; i < std::ssize(inputs); ++i) {
      const detail::Node* leaf = state_of(inputs[i]).history.node.get();
      if (leaf != nullptr && inputs[i].is_leaf() && !input_of_leaf_.contains(leaf)) {
        fail("capture: the function calls requires_grad() on input {}; do that before", i);
      }
      if (value_of(inputs[i]).node == i) continue;
      add_effect({.kind = Kind::write_back, .input = i}, "write_back", inputs[i]);
    }
    std::vector<CapturedValue> values;
    for (const DTensor& y : outputs) {
      if (!y.defined()) fail("capture: result {} of the function is undefined", values.size());
      values.push_back(use("the result", y));
    }
    add_node({.kind = Kind::output}, "output", values, {});
    return graph_;
  }

 private:
  static const CapturedValue& value_of(const DTensor& x) { return state_of(x).captured; }
  bool is_known(const DTensor& x) const { return value_of(x).capture == number_; }

  void add_effect(CapturedNode node, std::string_view name, const DTensor& x) {
    node.description.attributes = text("input={}", node.input);
    add_node(std::move(node), name, {use(name, x)}, {});
  }

  void add_node(CapturedNode node, std::string_view name,
                const std::vector<CapturedValue>& operands, std::span<const DTensor> results) {
    RankContext& context = RankContext::current();
    Node& description = node.description;
    description.op = name;
    description.module = context.current_module;
    description.in_backward = context.state<Recording>().in_backward;
    const int number = graph_->size();
    for (const DTensor& y : results) {
      if (y.mesh() != mesh_) {
        fail(
            "capture: {} is on {}, but input 0 on {}; a graph has one mesh, so redistribute the "
            "inputs to their root and make all tensors there",
            name, y.mesh(), mesh_);
      }
      state_of(y).captured = {number_, number, static_cast<int>(description.results.size())};
      description.results.push_back({y.shape(), y.dtype()});
    }
    add_vertex(node, *graph_);
    for (const CapturedValue& operand : operands) {
      add_edge(operand.node, number, CapturedEdge{operand.result}, *graph_);
    }
  }

  DeviceMesh mesh_;
  uint32_t number_ = ++captures_begun;
  std::shared_ptr<CapturedGraph> graph_ = std::make_shared<CapturedGraph>();
  std::unordered_map<const detail::Node*, int> input_of_leaf_;
};

}  // namespace

Graph capture(const Function& function, const std::vector<DTensor>& inputs) {
  refuse_capture("capture", "captures do not nest; call the function itself");
  if (inputs.empty()) fail("capture: there are no inputs, from which a replay would take its mesh");
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i].defined()) fail("capture: input {} is undefined", i);
  }
  Builder builder(inputs);
  const Scoped<Capture*> capturing(RankContext::current().state<Recording>().capture, &builder);
  return Graph(builder.finish(inputs, function(inputs)));
}

std::vector<Node> Graph::nodes() const {
  std::vector<Node> nodes;
  nodes.reserve(graph_->size());
  for (int i = 0; i < graph_->size(); ++i) {
    nodes.emplace_back((*graph_)[i].description).operands = graph_->operands_of(i);
  }
  return nodes;
}

std::vector<DTensor> Graph::operator()(const std::vector<DTensor>& inputs) const {
  return replay(*graph_, inputs);
}

}  // namespace tessera::graph
