#include "tessera/autograd/detail/pass.h"

#include <array>

#include "tessera/autograd/detail/conform.h"
#include "tessera/base/detail/format.h"
#include "tessera/base/detail/scoped.h"
#include "tessera/dtensor/detail/capturing.h"
#include "tessera/dtensor/detail/recipe.h"
#include "tessera/mesh/detail/common_mesh.h"
#include "tessera/ops/complex_numbers.h"
#include "tessera/ops/detail/support.h"
#include "tessera/ops/factories.h"
#include "tessera/ops/unary.h"
#include "tessera/tensor/detail/kernels.h"

namespace tessera::detail {
namespace {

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
    if (!grad.defined() || !is_inexact(grad.dtype())) continue;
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

}  // namespace

Pass::Pass(std::vector<Output> outputs, const BackwardOptions& options)
    : retain_(options.retain_graph || options.create_graph),
      reduces_(options.reduce_gradients),
      creates_graph_(options.create_graph),
      outputs_(std::move(outputs)) {
  for (Output& output : outputs_) output.grad = as_result(output.grad);
  discover();
}

void Pass::run_to_leaves() {
  stores_ = true;
  for (auto& [node, visit] : visits_) visit.runs = visit.wanted = true;
  run();
}

std::vector<DTensor> Pass::run_to(const std::vector<DTensor>& inputs) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto found = visits_.find(state_of(inputs[i]).history.node.get());
    if (found == visits_.end()) {
      fail("grad: the output was not computed from input {}, or that needs no gradient", i);
    }
    found->second.wanted = found->second.captured = true;
  }
  // Operands come before their consumers in this order.
  std::ranges::sort(nodes_, [](const Node* a, const Node* b) { return a->sequence < b->sequence; });
  for (Node* node : nodes_) {
    Visit& visit = visits_.at(node);
    for (const Edge& edge : node->operands) visit.runs = visit.runs || wants(edge);
    visit.wanted = visit.wanted || visit.runs;
  }
  run();
  std::vector<DTensor> grads;
  for (const DTensor& input : inputs) {
    const Edge& edge = state_of(input).history;
    const DTensor& found = visits_.at(edge.node.get()).grads[edge.result];
    grads.push_back(found.defined() ? as_result(found) : zeros_like(input));
  }
  return grads;
}

void Pass::run_without_weights() {
  defers_weights_ = true;
  run_to_leaves();
}

void Pass::run_weights(bool reduces) {
  reduces_ = reduces;
  const NoGrad unrecorded;
  const Scoped<bool> walking(RankContext::current().state<Recording>().in_backward, true);
  for (auto& [node, backward] : std::exchange(deferred_, {})) {
    const Scoped<std::string_view> within(RankContext::current().current_module, node->module);
    if (!backward.grads.empty()) differentiate(*node, std::move(backward), true, true);
    release_operands(*node, true);
    run_ready_nodes();
  }
  reducer_.finish();
}

DTensor Pass::as_result(const DTensor& x) const {
  const GradMode scope(true);
  return creates_graph_ && x.needs_grad() ? to(x, x.dtype()) : x.detach();
}

bool Pass::is_deferred(const Node& node, const Edge& operand) const {
  return defers_weights_ && node.is_product && operand.node &&
         (operand.node->kind == Node::Kind::leaf ||
          operand.node->kind == Node::Kind::parameter_view);
}

void Pass::discover() {
  const auto reach = [&](Node* node) -> Visit& {
    const auto [visit, is_new] = visits_.try_emplace(node, *node, memory_);
    if (is_new) nodes_.push_back(node);
    return visit->second;
  };
  for (const Output& output : outputs_) reach(output.edge.node.get());
  for (size_t next = 0; next != nodes_.size();) {
    Node* node = nodes_[next++];
    if (node->unit) ++open_leaves_[node->unit.get()];
    for (const Edge& edge : node->operands) {
      if (edge.node) ++reach(edge.node.get()).consumers;
    }
  }
}

void Pass::run() {
  for (Node* node : nodes_) {
    const Visit& visit = visits_.at(node);
    if (visit.runs && node->kind != Node::Kind::leaf && !node->gradient) {
      fail("backward: an earlier pass has freed what {} saved; set retain_graph in that one",
           node->name);
    }
    if (visit.consumers == 0) ready_.push(node);
  }
  const GradMode scope(creates_graph_);
  const Scoped<bool> walking(RankContext::current().state<Recording>().in_backward, true);
  for (Output& output : outputs_)
    contribute("the caller", output.edge, std::exchange(output.grad, {}));
  run_ready_nodes();
  const Uncaptured by_the_replay;
  reducer_.finish();
}

void Pass::run_ready_nodes() {
  while (!ready_.empty()) {
    Node& node = *ready_.top();
    ready_.pop();
    const Scoped<std::string_view> within(RankContext::current().current_module, node.module);
    if (std::ranges::any_of(node.operands,
                            [&](const Edge& edge) { return is_deferred(node, edge); })) {
      deferred_.push_back({&node, {}});
    }
    if (Visit& visit = visits_.at(&node); visit.wanted) process(node, visit);
    if (node.unit && --open_leaves_[node.unit.get()] == 0) {
      const Uncaptured by_the_replay;
      reducer_.close(*node.unit);
    }
    release_operands(node, false);
  }
}

void Pass::release_operands(const Node& node, bool deferred) {
  for (const Edge& edge : node.operands) {
    if (!edge.node || is_deferred(node, edge) != deferred) continue;
    if (--visits_.at(edge.node.get()).consumers == 0) ready_.push(edge.node.get());
  }
}

/// A leaf's only gradient may stay in a half type until a whole bucket is converted at once.
bool Pass::is_widened_by_reducer(const Node& node, const Visit& visit, const DTensor& grad) const {
  const Node::Result& value = node.results[0];
  return node.kind == Node::Kind::leaf && is_half(grad.dtype()) && value.dtype == DType::float32 &&
         !visit.pending[0].defined() && !visit.grads[0].defined() &&
         !grad.layout().pending().empty() && grad.mesh() == value.mesh && stores_ && reduces_ &&
         !node.put_off && value.hooks.empty() && !creates_graph_ && current_capture() == nullptr;
}

/// Between micro-batches, a gradient in a half type joins the leaf's float32 sum in one pass.
bool Pass::adds_while_widening(Node& node, const DTensor& grad) const {
  if (!stores_ || reduces_ || !node.put_off || !node.grad.defined() || !is_half(grad.dtype()) ||
      node.grad.dtype() != DType::float32 || !node.results[0].hooks.empty() ||
      node.grad.mesh() != grad.mesh() || node.grad.layout() != grad.layout() ||
      (!grad.layout().pending().empty() && grad.layout().pending().op != ReduceOp::sum) ||
      current_capture() != nullptr) {
    return false;
  }
  node.grad = node.grad.detach();
  const Tensor& total = writable_shard(node.grad);
  const std::array terms = {&total, static_cast<const Tensor*>(&state_of(grad).shard)};
  if (const Kernels* run = kernels(total); run && total.numel() > 0 && grad.mesh().is_member()) {
    run->map(MapOp::add, DType::float32, terms, total);
  }
  return true;
}

void Pass::contribute(std::string_view op, const Edge& edge, const DTensor& grad) {
  const Node::Result& value = edge.node->results[edge.result];
  DTensor fitted = with_shape_of(op, value, grad);
  if (is_complex(fitted.dtype()) && !is_complex(value.dtype)) fitted = real(fitted);
  // On its way to a wider leaf it stays wide: rounding a pending sum would reduce it at once.
  const bool passes = edge.node->kind == Node::Kind::parameter_view ||
                      edge.node->kind == Node::Kind::redistribution;
  if (adds_while_widening(*edge.node, fitted)) return;
  Visit& visit = visits_.at(edge.node.get());
  DTensor& earlier = visit.pending[edge.result];
  if (edge.node->kind == Node::Kind::leaf && earlier.defined())
    earlier = as_type(earlier, value.dtype);
  if (fitted.dtype() != value.dtype && !is_widened_by_reducer(*edge.node, visit, fitted)) {
    fitted = as_type(fitted, passes ? promote_types(fitted.dtype(), value.dtype) : value.dtype);
  }
  // Contributions must be able to meet, which those from a mesh of other ranks cannot.
  if (fitted.mesh() != value.mesh && !common_mesh(fitted.mesh(), value.mesh)) {
    fitted = laid_out(value, fitted);
  }
  const bool is_pending = !fitted.layout().pending().empty();
  accumulate(is_pending ? earlier : visit.grads[edge.result], fitted);
}

/// The sum that a contribution to `edge` will join. The first one for a leaf joins what earlier
/// passes have left there, unless a hook or a conversion comes between.
DTensor& Pass::total_for(const Edge& edge) {
  Node* node = edge.node.get();
  Visit& visit = visits_.at(node);
  DTensor& pending = visit.pending[edge.result];
  DTensor& running = pending.defined() ? pending : visit.grads[edge.result];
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
void Pass::complete(const Node& node, const Node::Result& value, bool captured, DTensor& grad) {
  const bool passes = node.kind != Node::Kind::op;
  if (passes && !captured && value.hooks.empty()) return;
  const bool is_leaf = node.kind == Node::Kind::leaf;
  if (grad.dtype() != value.dtype) grad = as_type(grad, value.dtype);
  // A hook or a gradient function may write to it, so it must have a handle of its own.
  if (TensorState::handles(grad) > 1 || grad.needs_grad() || !is_laid_out(value, grad, is_leaf)) {
    grad = laid_out(value, grad, is_leaf);
  }
  for (const GradientHook& hook : value.hooks) {
    const DTensor other = hook(grad);
    if (other.defined()) {
      grad = laid_out(value, as_type(with_shape_of("a hook", value, other), value.dtype), is_leaf);
    }
  }
}

/// Adds the pending contributions to the others.
void Pass::join_pending(Node& node, Visit& visit) {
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

void Pass::process(Node& node, Visit& visit) {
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
  Backward backward{visit.captured ? visit.grads : std::exchange(visit.grads, {}), {}, {}, unused};
  if (node.kind == Node::Kind::leaf) return store(node, std::exchange(backward.grads[0], {}));

  const bool defers = !deferred_.empty() && deferred_.back().node == &node;
  if (defers) deferred_.back().backward = backward;
  differentiate(node, std::move(backward), false, !defers);
}

void Pass::differentiate(Node& node, Backward backward, bool deferred, bool frees) {
  // Adding in place would be hidden from a graph, so there a function is offered no total.
  const bool offers_totals = !creates_graph_ && current_capture() == nullptr;
  backward.adds_to_leaves = stores_ && offers_totals;
  DTensor no_total;
  for (const Edge& edge : node.operands) {
    const bool needs = wants(edge) && is_deferred(node, edge) == deferred;
    backward.needs.push_back(needs);
    backward.totals.push_back(!needs ? nullptr : offers_totals ? &total_for(edge) : &no_total);
  }
  Gradients grads =
      creates_graph_ ? gradient_with_history(node, backward) : node.gradient(backward);
  if (frees && !retain_) node.gradient = nullptr;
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

void Pass::store(Node& leaf, DTensor grad) {
  if (Capture* capture = current_capture()) capture->add_gradient(leaf, grad, reduces_);
  const Uncaptured by_the_replay;
  reducer_.add(leaf, std::move(grad), reduces_);
}

}  // namespace tessera::detail
