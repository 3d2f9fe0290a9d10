#include "tessera/autograd/backward.h"

#include <queue>
#include <unordered_map>

#include "tessera/autograd/detail/conform.h"
#include "tessera/autograd/detail/reducer.h"
#include "tessera/base/detail/format.h"
#include "tessera/base/detail/scoped.h"
#include "tessera/dtensor/detail/capturing.h"
#include "tessera/dtensor/detail/recipe.h"
#include "tessera/dtensor/detail/row_gradient.h"
#include "tessera/dtensor/detail/uses.h"
#include "tessera/mesh/detail/common_mesh.h"
#include "tessera/ops/detail/support.h"
#include "tessera/ops/factories.h"
#include "tessera/ops/unary.h"

namespace tessera {
namespace {

using namespace detail;

DTensor zeros_for(const Node::Result& value) {
  if (current_capture() == nullptr) return zeros_view(value.mesh, value.layout, value.dtype);
  return zeros_like(placeholder(value));
}

/// Runs the gradient function of `node` while gradients are recorded. If what it gives cannot be
/// differentiated, that gets a history which throws, so that it never counts as a constant.
Gradients gradient_with_history(const Node& node, const Backward& backward) {
  bool& has_read_raw = RankContext::current().state<Recording>().has_read_raw;
  const Scoped<bool> watching(has_read_raw, false);
  Gradients grads = node.gradient(backward);
  if (!node.once_differentiable && !has_read_raw) return grads;
  for (DTensor& grad : grads) {
    if (!grad.defined() || !is_floating(grad.dtype())) continue;
    const DTensor depends = std::exchange(grad, grad.detach());
    Node& guard = add_node(Node::Kind::op, node.name, {grad}, backward.grads);
    guard.operands.push_back(state_of(depends).history);
    guard.operands.insert(guard.operands.end(), node.operands.begin(), node.operands.end());
    guard.gradient = [name = node.name](const Backward&) -> Gradients {
      fail(
          "backward: the gradient of {} cannot be differentiated; make it an OpDefinition whose "
          "gradient is written in DTensor ops, or which has a composition and no gradient",
          name);
    };
  }
  return grads;
}

/// One walk from an output back to its leaves.
///
/// A node runs when all its consumers have, the latest recorded first. That order depends only on
/// the program, so every rank issues the same collectives in the same order. A leaf is finished as
/// soon as its last contribution is in, so that its gradient need not wait unreduced.
class Pass {
 public:
  Pass(std::string_view op, const DTensor& output, const BackwardOptions& options)
      : retain_(options.retain_graph || options.create_graph),
        reduces_(options.reduce_gradients),
        creates_graph_(options.create_graph) {
    if (!output.needs_grad()) {
      fail(
          "{}: the output was not computed from a tensor with requires_grad(), or gradients were "
          "off",
          op);
    }
    if (!options.grad.defined() && output.numel() != 1) {
      fail("{}: the output has the shape {}; reduce it to one element, or pass its gradient", op,
           output.shape());
    }
    if (options.grad.defined() && options.grad.shape() != output.shape()) {
      fail("{}: the output has the shape {}, but the gradient {}", op, output.shape(),
           options.grad.shape());
    }
    if (Capture* capture = current_capture()) capture->use(op, output);
    root_ = state_of(output).history;
    seed_ = options.grad.defined() ? as_result(options.grad) : ones_like(output);
    discover();
  }

  void run_to_leaves() {
    stores_ = true;
    for (auto& [node, visit] : visits_) visit.runs = visit.wanted = true;
    run();
  }

  std::vector<DTensor> run_to(const std::vector<DTensor>& inputs) {
    for (size_t i = 0; i < inputs.size(); ++i) {
      const auto found = visits_.find(state_of(inputs[i]).history.node.get());
      if (found == visits_.end()) {
        fail("grad: the output was not computed from input {}, or that needs no gradient", i);
      }
      found->second.wanted = found->second.captured = true;
    }
    // Operands come before their consumers in this order.
    std::ranges::sort(nodes_,
                      [](const Node* a, const Node* b) { return a->sequence < b->sequence; });
    for (Node* node : nodes_) {
      Visit& visit = visits_[node];
      for (const Edge& edge : node->operands) visit.runs = visit.runs || wants(edge);
      visit.wanted = visit.wanted || visit.runs;
    }
    run();
    std::vector<DTensor> grads;
    for (const DTensor& input : inputs) {
      const Edge& edge = state_of(input).history;
      const DTensor& found = visits_[edge.node.get()].grads[edge.result];
      grads.push_back(found.defined() ? as_result(found) : zeros_like(input));
    }
    return grads;
  }

 private:
  struct Visit {
    int64_t consumers = 0;
    /// Whether it needs gradients, passes them on, and keeps them for the caller.
    bool wanted = false;
    bool runs = false;
    bool captured = false;
    /// The contributions to each result. Pending ones are added up apart from the others, so that
    /// they are reduced once.
    std::vector<DTensor> grads;
    std::vector<DTensor> pending;
  };

  struct Later {
    bool operator()(const Node* a, const Node* b) const {
      return std::pair(a->kind == Node::Kind::leaf, a->sequence) <
             std::pair(b->kind == Node::Kind::leaf, b->sequence);
    }
  };

  /// A new tensor, with the history of `x` only if a graph is wanted.
  DTensor as_result(const DTensor& x) const {
    const GradMode scope(true);
    return creates_graph_ && x.needs_grad() ? to(x, x.dtype()) : x.detach();
  }

  bool wants(const Edge& edge) { return edge.node && visits_[edge.node.get()].wanted; }

  void discover() {
    nodes_ = {root_.node.get()};
    for (size_t i = 0; i < nodes_.size(); ++i) {
      Node* node = nodes_[i];
      visits_[node].grads.resize(node->results.size());
      visits_[node].pending.resize(node->results.size());
      if (node->unit) ++open_leaves_[node->unit.get()];
      for (const Edge& edge : node->operands) {
        if (edge.node && visits_[edge.node.get()].consumers++ == 0) {
          nodes_.push_back(edge.node.get());
        }
      }
    }
  }

  void run() {
    for (Node* node : nodes_) {
      if (visits_[node].runs && node->kind != Node::Kind::leaf && !node->gradient) {
        fail("backward: an earlier pass has freed what {} saved; set retain_graph in that one",
             node->name);
      }
    }
    const GradMode scope(creates_graph_);
    const Scoped<bool> walking(RankContext::current().state<Recording>().in_backward, true);
    contribute("the caller", root_, std::exchange(seed_, {}));
    std::priority_queue<Node*, std::vector<Node*>, Later> ready;
    for (ready.push(root_.node.get()); !ready.empty();) {
      Node& node = *ready.top();
      ready.pop();
      const Scoped<std::string_view> within(RankContext::current().current_module, node.module);
      if (visits_[&node].wanted) process(node, visits_[&node]);
      if (node.unit && --open_leaves_[node.unit.get()] == 0) {
        const Uncaptured by_the_replay;
        reducer_.close(*node.unit);
      }
      for (const Edge& edge : node.operands) {
        if (edge.node && --visits_[edge.node.get()].consumers == 0) ready.push(edge.node.get());
      }
    }
    const Uncaptured by_the_replay;
    reducer_.finish();
  }

  /// A leaf's only gradient may stay in a half type until a whole bucket is converted at once.
  bool is_widened_by_reducer(const Node& node, const Visit& visit, const DTensor& grad) const {
    const Node::Result& value = node.results[0];
    return node.kind == Node::Kind::leaf && is_half(grad.dtype()) &&
           value.dtype == DType::float32 && !visit.pending[0].defined() &&
           !visit.grads[0].defined() && !grad.layout().pending().empty() &&
           grad.mesh() == value.mesh && stores_ && reduces_ && !node.put_off &&
           value.hooks.empty() && !creates_graph_ && current_capture() == nullptr;
  }

  void contribute(std::string_view op, const Edge& edge, const DTensor& grad) {
    const Node::Result& value = edge.node->results[edge.result];
    DTensor fitted = with_shape_of(op, value, grad);
    // On its way to a wider leaf it stays wide: rounding a pending sum would reduce it at once.
    const bool passes = edge.node->kind == Node::Kind::parameter_view ||
                        edge.node->kind == Node::Kind::redistribution;
    Visit& visit = visits_[edge.node.get()];
    DTensor& earlier = visit.pending[edge.result];
    if (edge.node->kind == Node::Kind::leaf && earlier.defined())
      earlier = as_type(earlier, value.dtype);
    if (!is_widened_by_reducer(*edge.node, visit, fitted)) {
      fitted = as_type(fitted, passes ? promote_types(fitted.dtype(), value.dtype) : value.dtype);
    }
    // Contributions must be able to meet, which those from a mesh of other ranks cannot.
    if (fitted.mesh() != value.mesh && !common_mesh(fitted.mesh(), value.mesh)) {
      fitted = laid_out(value, fitted);
    }
    const bool is_pending = !fitted.layout().pending().empty();
    accumulate((is_pending ? visit.pending : visit.grads)[edge.result], fitted);
  }

  /// The sum that a contribution to `edge` will join. The first one for a leaf joins what earlier
  /// passes have left there, unless a hook or a conversion comes between.
  DTensor& total_for(const Edge& edge) {
    Node* node = edge.node.get();
    Visit& visit = visits_[node];
    DTensor& running =
        (visit.pending[edge.result].defined() ? visit.pending : visit.grads)[edge.result];
    const Node::Result& value = node->results[edge.result];
    if (running.defined() || !stores_ || !value.hooks.empty()) return running;
    // This is how a module's parameter reaches its ops.
    if (node->kind == Node::Kind::parameter_view && node->is_cast) {
      node = node->operands[0].node.get();
    }
    const bool joins = node->kind == Node::Kind::leaf && node->results[0].hooks.empty() &&
                       node->results[0].dtype == value.dtype;
    return joins ? node->grad : running;
  }

  /// Redistributes the sum of all contributions, once, and runs the hooks.
  static void complete(const Node& node, const Node::Result& value, bool captured, DTensor& grad) {
    const bool passes = node.kind != Node::Kind::op;
    if (passes && !captured && value.hooks.empty()) return;
    const bool is_leaf = node.kind == Node::Kind::leaf;
    grad = laid_out(value, as_type(grad, value.dtype), is_leaf);
    for (const GradientHook& hook : value.hooks) {
      const DTensor other = hook(grad);
      if (other.defined()) {
        grad =
            laid_out(value, as_type(with_shape_of("a hook", value, other), value.dtype), is_leaf);
      }
    }
  }

  /// Adds the pending contributions to the others.
  void join_pending(Node& node, Visit& visit) {
    for (size_t i = 0; i < node.results.size(); ++i) {
      DTensor pending = std::exchange(visit.pending[i], {});
      const Node::Result& value = node.results[i];
      DTensor& total = visit.grads[i];
      if (!pending.defined()) continue;
      if (!total.defined()) {
        total = std::move(pending);
      } else if (node.kind == Node::Kind::op) {
        accumulate(total, laid_out(value, pending));
      } else if (!reduces_) {
        accumulate_unreduced(total, pending);
      } else if (node.kind == Node::Kind::leaf && stores_ && value.hooks.empty()) {
        store(node, std::move(pending));
      } else {
        accumulate(total, pending);
      }
    }
  }

  void process(Node& node, Visit& visit) {
    join_pending(node, visit);
    const auto arrived = [](const DTensor& grad) { return grad.defined(); };
    if (!node.always_runs && std::ranges::none_of(visit.grads, arrived)) return;
    Dims unused;
    for (size_t i = 0; i < node.results.size(); ++i) {
      const Node::Result& value = node.results[i];
      if (!visit.grads[i].defined()) {
        unused.push_back(static_cast<int>(i));
        visit.grads[i] = zeros_for(value);
      }
      complete(node, value, visit.captured, visit.grads[i]);
    }
    if (!visit.runs) return;
    Backward backward{
        visit.captured ? visit.grads : std::exchange(visit.grads, {}), {}, {}, unused};
    if (node.kind == Node::Kind::leaf) return store(node, std::exchange(backward.grads[0], {}));

    // Adding in place would be hidden from a graph, so there a function is offered no total.
    const bool offers_totals = !creates_graph_ && current_capture() == nullptr;
    backward.adds_to_leaves = stores_ && offers_totals;
    DTensor no_total;
    for (const Edge& edge : node.operands) {
      backward.needs.push_back(wants(edge));
      backward.totals.push_back(!wants(edge)    ? nullptr
                                : offers_totals ? &total_for(edge)
                                                : &no_total);
    }
    Gradients grads =
        creates_graph_ ? gradient_with_history(node, backward) : node.gradient(backward);
    if (!retain_) node.gradient = nullptr;
    if (grads.size() != node.operands.size()) {
      fail("backward: {} gave {} gradients for its {} operands", node.name, grads.size(),
           node.operands.size());
    }
    backward.grads.clear();
    for (size_t i = 0; i < grads.size(); ++i) {
      if (backward.needs[i] && grads[i].defined()) {
        contribute(node.name, node.operands[i], std::exchange(grads[i], {}));
      }
    }
  }

  void store(Node& leaf, DTensor grad) {
    if (Capture* capture = current_capture()) capture->add_gradient(leaf, grad, reduces_);
    const Uncaptured by_the_replay;
    reducer_.add(leaf, std::move(grad), reduces_);
  }

  bool retain_;
  bool reduces_;
  bool creates_graph_;
  bool stores_ = false;
  Reducer reducer_;
  std::unordered_map<const GradientUnit*, int64_t> open_leaves_;
  Edge root_;
  DTensor seed_;
  std::vector<Node*> nodes_;
  std::unordered_map<const Node*, Visit> visits_;
};

}  // namespace

void backward(const DTensor& output, const BackwardOptions& options) {
  if (options.create_graph) {
    fail(
        "backward: a leaf and a gradient with a history would keep each other alive; use "
        "grad(output, "
        "inputs, {{.create_graph = true}})");
  }
  Pass("backward", output, options).run_to_leaves();
}

void DTensorMethods::backward() const { tessera::backward(self()); }

void DTensorMethods::backward(const BackwardOptions& options) const {
  tessera::backward(self(), options);
}

void reduce_gradients(const std::vector<DTensor>& leaves) {
  const NoGrad scope;
  Reducer reducer;
  for (const DTensor& x : leaves) {
    if (rows_of_gradient(x) != nullptr || !x.grad().defined()) continue;
    Node& leaf = *state_of(x).history.node;
    if (std::exchange(leaf.put_off, false)) reducer.add(leaf, std::exchange(leaf.grad, {}));
  }
  reducer.finish();
}

std::vector<DTensor> grad(const DTensor& output, const std::vector<DTensor>& inputs,
                          const BackwardOptions& options) {
  return Pass("grad", output, options).run_to(inputs);
}

void register_hook(const DTensor& x, GradientHook hook) {
  if (!x.needs_grad()) {
    fail(
        "register_hook: the tensor needs no gradient; call requires_grad() on it or on its "
        "sources");
  }
  const Edge& edge = state_of(x).history;
  edge.node->results[edge.result].hooks.push_back(std::move(hook));
}

}  // namespace tessera
