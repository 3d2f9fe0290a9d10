#include "tessera/dtensor/detail/ties.h"

#include "tessera/dtensor/detail/built_in.h"
#include "tessera/dtensor/detail/tensor_state.h"
#include "tessera/dtensor/grad_mode.h"

namespace tessera::detail {
namespace {

struct Tied {
  /// The operands after the first.
  Tensors others;
  /// Under `recompute`, reading it starts the second run. All ranks then start theirs here, also
  /// one that has saved nothing else.
  SavedTensor trigger;

  void describe(AttributeWriter& /*writer*/) const {}
};

/// Gradients that are to be differentiated take collectives in turn. So each of the others gets one
/// with a history, if only of zeros, and all are tied to what came before.
Gradients tie_gradient(const OpBackward& backward, const Tied& a) {
  a.trigger.get();
  if (!is_grad_enabled()) return pass_gradient(backward, a);
  Ties all;
  for (const DTensor& other : a.others) all.add(other);
  all.add(backward.grad());
  Gradients gradients = {all.tie(backward.grad())};
  for (const DTensor& other : a.others) gradients.push_back(all.tie(other.detach()));
  return gradients;
}

const BuiltIn<Tied> kTie({.name = "tie",
                          .gradient = tie_gradient,
                          .uses = uses_nothing(),
                          .composition = [](const Tensors& x, const Tied& /*a*/) -> Tensors {
                            return {x[0]};
                          }});

}  // namespace

void Ties::add(const DTensor& x) {
  if (!x.needs_grad()) return;
  state_of(histories_.emplace_back(placeholder(Node::result_like(x)))).history =
      state_of(x).history;
}

DTensor Ties::tie(const DTensor& x) const {
  Tied tied;
  for (const DTensor& other : histories_) {
    // A backward that has ended needs no rank any more.
    const Node& node = *state_of(other).history.node;
    if (node.gradient || node.kind == Node::Kind::leaf) tied.others.push_back(other);
  }
  if (is_grad_enabled() && !tied.others.empty())
    tied.trigger =
        SavedTensor(zeros_view(x.mesh(), Layout::replicated({}, x.mesh().shape()), DType::uint8));
  Operands operands(tied.others);
  operands.insert(0, &x);
  return kTie(operands, tied);
}

}  // namespace tessera::detail
