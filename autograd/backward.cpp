#include "tessera/autograd/backward.h"

#include "tessera/autograd/detail/pass.h"
#include "tessera/base/detail/format.h"
#include "tessera/dtensor/detail/capturing.h"
#include "tessera/dtensor/detail/row_gradient.h"
#include "tessera/dtensor/detail/stages.h"
#include "tessera/ops/factories.h"

namespace tessera {
namespace {

using namespace detail;

Pass pass_from(std::string_view op, const DTensor& output, const BackwardOptions& options) {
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
  if (!options.grad.defined() && is_complex(output.dtype()))
    fail("{}: the output is {}; take a real loss of it, or pass its gradient", op, output.dtype());
  if (options.grad.defined() && options.grad.shape() != output.shape()) {
    fail("{}: the output has the shape {}, but the gradient {}", op, output.shape(),
         options.grad.shape());
  }
  if (Capture* capture = current_capture()) capture->use(op, output);
  return {{{state_of(output).history, options.grad.defined() ? options.grad : ones_like(output)}},
          options};
}

}  // namespace

void backward(const DTensor& output, const BackwardOptions& options) {
  if (options.create_graph) {
    fail(
        "backward: a leaf and a gradient with a history would keep each other alive; use "
        "grad(output, inputs, {{.create_graph = true}})");
  }
  if (Staging::current().mover) {
    fail("backward: run_pipeline runs it by its schedule; only return the loss from the function");
  }
  pass_from("backward", output, options).run_to_leaves();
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
  return pass_from("grad", output, options).run_to(inputs);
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
