#include "tessera/dtensor/detail/recorded_op.h"

#include "tessera/base/detail/format.h"
#include "tessera/dtensor/detail/built_in.h"
#include "tessera/dtensor/detail/layout_ops.h"
#include "tessera/dtensor/detail/op_plan.h"
#include "tessera/dtensor/detail/recipe.h"
#include "tessera/dtensor/detail/tensor_state.h"
#include "tessera/dtensor/grad_mode.h"

namespace tessera {
namespace detail {
namespace {

Node::Kind kind_for(Role role, const DTensor& first) {
  if (role == Role::view || role == Role::cast) return kind_of_view(first);
  return role == Role::redistribution ? Node::Kind::redistribution : Node::Kind::op;
}

/// Whether an operand that is given twice, as in a square, may be saved once. A user's gradient may
/// write to it, and recomputation counts what is saved.
bool shares_saved(const AnyOp& op) {
  const OpTraits& traits = op.parts().traits;
  return traits.is_built_in && !traits.saves_moved_operands &&
         !RankContext::current().state<Recording>().saver;
}

}  // namespace

void RecordedOp::record(const AnyOp& op, const void* attributes, const Operands& operands,
                        std::span<const DTensor> results, const Call* call) {
  const AnyOp::Parts& parts = op.parts();
  Operands made = {};
  for (const DTensor& y : results) made.push_back(&y);
  if (!has_floating(made)) return;
  Node& node = add_node(kind_for(parts.traits.role, *operands[0]), parts.name, made, operands);
  if (parts.traits.layout_operand >= 0) node.operands[parts.traits.layout_operand] = {};
  node.always_runs = parts.traits.always_runs;
  node.is_cast = parts.traits.role == Role::cast;
  node.is_product = parts.traits.is_product;
  node.once_differentiable = parts.once_differentiable;

  RecordedOp recorded{op.shared_from_this(), op.copy(attributes), &node};
  std::vector<Value>& values = recorded.values;
  const int count = operands.size();
  values.reserve(count + results.size());
  for (const DTensor* x : operands) {
    values.push_back(
        {x->defined() ? Node::result_like(*x) : Node::Result(), {}, parts.uses.empty()});
  }
  for (const Node::Result& y : node.results) values.push_back({y, {}, parts.uses.empty()});
  for (int i = 0; i < count && !parts.uses.empty(); ++i) {
    if (!node.operands[i].node) continue;
    const GradientUses& uses = parts.uses[std::min<size_t>(i, parts.uses.size() - 1)];
    // An op may list an operand that a call leaves out.
    for (const int used : uses.operands) {
      if (used < count) values.at(used).is_saved = true;
    }
    for (const int used : uses.results) values.at(count + used).is_saved = true;
  }
  for (int i = 0; i < std::ssize(values); ++i) {
    if (!values[i].is_saved || !parts.has_gradient) continue;
    if (i >= count) {
      values[i].saved = SavedTensor(results[i - count]);
    } else if (call != nullptr && parts.traits.saves_moved_operands && call->plan().routes[i]) {
      const OpPlan& plan = call->plan();
      values[i].saved = SavedTensor(wrap((*call)[i], plan.mesh, plan.chosen.operands[i]));
    } else if (i > 0 && operands[i] == operands[i - 1] && values[i - 1].is_saved &&
               shares_saved(op)) {
      values[i].saved = values[i - 1].saved;
    } else {
      values[i].saved = SavedTensor(*operands[i]);
    }
  }
  node.gradient = std::move(recorded);
}

Gradients RecordedOp::operator()(const Backward& backward) const {
  if (!op->parts().has_gradient) {
    fail("backward: {} has no gradient; define one, or detach its operands", node->name);
  }
  return op->gradient(OpBackward(backward, *this), attributes.get());
}

DTensor RecordedOp::restore(size_t position, const Edge& history) const {
  const Value& value = values.at(position);
  if (!value.is_saved) {
    const size_t count = node->operands.size();
    fail("backward: the gradient of {} reads {} {}, which was not saved; list it in its uses",
         node->name, position < count ? "operand" : "result",
         position < count ? position : position - count);
  }
  DTensor x = value.saved.get();
  if (!x.defined()) return x;
  const bool has_history = is_grad_enabled() && history.node && is_inexact(x.dtype());
  if (!has_history && state_of(x).captured == value.type.captured) return x;
  x = x.detach();
  state_of(x).captured = value.type.captured;
  if (has_history) state_of(x).history = history;
  return x;
}

}  // namespace detail

bool OpBackward::has_grad(int result) const { return !backward_.unused.contains(result); }

DTensor OpBackward::operand(int operand) const {
  return op_.restore(operand, op_.node->operands.at(operand));
}

DTensor OpBackward::result(int result) const {
  return op_.restore(op_.node->operands.size() + result, {op_.node->shared_from_this(), result});
}

const Shape& OpBackward::shape(int operand) const {
  return op_.values.at(operand).type.layout.shape();
}

DTensor OpBackward::like(int operand) const {
  return detail::like(detail::placeholder(op_.values.at(operand).type));
}

}  // namespace tessera
