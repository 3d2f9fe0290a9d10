#include "tessera/pipeline/detail/step_gradients.h"

#include "tessera/autograd/backward.h"
#include "tessera/base/detail/format.h"
#include "tessera/base/detail/scoped.h"
#include "tessera/collectives/detail/control.h"
#include "tessera/collectives/detail/gradient_sums.h"
#include "tessera/dtensor/detail/stages.h"
#include "tessera/dtensor/detail/uses.h"

namespace tessera::detail {

StepGradients::StepGradients(const nn::Module& model, std::optional<DeviceMesh> whole, int dim)
    : parameters_(model.parameters()),
      whole_(std::move(whole)),
      dim_(dim),
      first_sequence_(Node(Node::Kind::leaf, {}).sequence) {}

void StepGradients::add_shared_leaves(const Outline& outline) {
  for (const std::shared_ptr<Node>& node : outline.shared_leaves) {
    const DeviceMesh root = node->results[0].mesh.root();
    // A leaf that is made anew in each call lives only in the outline, and nobody reads its sum.
    if (node->sequence > first_sequence_ && node.use_count() > 1) {
      fail(
          "run_pipeline: a tensor of the shape {} first needs a gradient inside the function, and "
          "outlives it; call requires_grad() before the step",
          node->results[0].layout.shape());
    }
    if (node->sequence > first_sequence_ || shared_.contains(node->sequence) ||
        whole_mesh_of(root) != whole_) {
      continue;
    }
    DTensor& leaf = shared_[node->sequence] = placeholder(node->results[0]);
    state_of(leaf).history = {node, 0};
    // What earlier steps have left must be in the sum once.
    if (root.is_member() && root.coordinate()[dim_] > 0) leaf.zero_grad();
  }
}

void StepGradients::finish() {
  std::vector<DTensor> leaves = parameters_;
  for (const auto& [sequence, leaf] : shared_) leaves.push_back(leaf);
  reduce_gradients(leaves);
  if (!whole_) return;
  for (const auto& [sequence, leaf] : shared_) sum_over_stages(leaf);
  pass_on_which_have_gradients();
}

void StepGradients::sum_over_stages(const DTensor& leaf) const {
  Node& node = *state_of(leaf).history.node;
  const Node::Result& value = node.results[0];
  DTensor term = leaf.grad();
  if (!term.defined()) term = without_data(value.mesh, value.layout, value.dtype);
  if (value.mesh.is_member()) {
    const Scoped<bool> summing(sums_gradients(), true);
    const Scoped<std::string_view> serving(RankContext::current().current_op, "backward");
    const Scoped<std::string_view> within(RankContext::current().current_module, node.module);
    const Communicator stages = value.mesh.root().communicator(MeshDimSet::of(dim_));
    term = wrap(
        checked_all_reduce(stages, state_of(term).shard, ReduceOp::sum, value.layout.hash()).wait(),
        value.mesh, value.layout);
  }
  leaf.set_grad(term);
  note_use(UseEvent::Use::gradient, node.grad, &node);
}

/// A rank that passes through backward gets gradients on `meta`, by which optimizers count their
/// steps alike on all ranks. Here it has not passed through, so it is told.
void StepGradients::pass_on_which_have_gradients() const {
  std::vector<int64_t> has_gradient;
  has_gradient.reserve(parameters_.size());
  for (const DTensor& parameter : parameters_) {
    const Node& leaf = *state_of(parameter).history.node;
    has_gradient.push_back(parameter.mesh().is_member() && (leaf.rows || leaf.grad.defined()) ? 1
                                                                                              : 0);
  }
  if (parameters_.empty() || !whole_) return;
  has_gradient = reduce_numbers("run_pipeline", whole_->communicator(MeshDimSet::of(dim_)),
                                has_gradient, ReduceOp::max);
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const DTensor& parameter = parameters_[i];
    if (has_gradient[i] == 0 || parameter.mesh().is_member()) continue;
    parameter.set_grad(without_data(parameter.mesh(), parameter.layout(), parameter.dtype()));
  }
}

}  // namespace tessera::detail
