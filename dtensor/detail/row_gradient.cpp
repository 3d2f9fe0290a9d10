#include "tessera/dtensor/detail/row_gradient.h"

#include "tessera/dtensor/detail/recorded_op.h"
#include "tessera/dtensor/detail/tensor_state.h"
#include "tessera/dtensor/detail/uses.h"

namespace tessera::detail {
namespace {

bool is_current(const RowGradient& gradient) {
  return !gradient.dense.defined() || state_of(gradient.dense).version < 0;
}

}  // namespace

Node* leaf_for_rows(const OpBackward& backward, int operand) {
  if (!backward.plain().adds_to_leaves) return nullptr;
  Node* node = RecordedOp::of(backward).node->operands[operand].node.get();
  // This is how a module's parameter reaches its ops.
  if (node->kind == Node::Kind::parameter_view && node->is_cast && node->results[0].hooks.empty()) {
    node = node->operands[0].node.get();
  }
  const Node::Result& value = node->results[0];
  const bool takes_rows = node->kind == Node::Kind::leaf && value.hooks.empty() &&
                          value.layout.pending().empty() && !node->grad.defined() &&
                          (!node->rows || is_current(*node->rows));
  return takes_rows ? node : nullptr;
}

void add_rows(Node& leaf, const local::SparseRows& rows) {
  const local::SparseRows added{rows.positions,
                                rows.values.to(compute_type(leaf.results[0].dtype))};
  leaf.rows = std::make_shared<RowGradient>(
      RowGradient{leaf.rows ? local::add(leaf.rows->rows, added) : added});
  note_use(UseEvent::Use::gradient, leaf.rows->rows.values, &leaf);
}

const local::SparseRows* rows_of_gradient(const DTensor& x) {
  const Node* node = state_of(x).history.node.get();
  return node != nullptr && node->rows && is_current(*node->rows) ? &node->rows->rows : nullptr;
}

const DTensor& dense_gradient(Node& leaf) {
  if (!leaf.rows) return leaf.grad;
  auto& [rows, dense] = *leaf.rows;
  if (!dense.defined()) {
    const Node::Result& value = leaf.results[0];
    Tensor shard =
        Tensor::zeros(shard_shape(value.mesh, value.layout), value.dtype, shard_device(value.mesh));
    local::scatter(shard, 0, rows.positions.reshape({rows.positions.numel(), 1}), rows.values);
    dense = wrap(std::move(shard), value.mesh, value.layout);
    state_of(dense).given = leaf.given;
    note_use(UseEvent::Use::gradient, dense, &leaf);
  }
  return dense;
}

void make_gradient_dense(Node& leaf) {
  if (!leaf.rows) return;
  leaf.grad = dense_gradient(leaf);
  leaf.rows.reset();
}

}  // namespace tessera::detail
