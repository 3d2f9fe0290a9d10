#include "tessera/nn/detail/kept_weights.h"

#include "tessera/dtensor/detail/built_in.h"
#include "tessera/dtensor/detail/capturing.h"
#include "tessera/nn/detail/gatherer.h"
#include "tessera/ops/unary.h"

namespace tessera::detail {
namespace {

KeptWeights*& innermost_kept_weights() { return RankContext::current().state<KeptWeights*>(); }

struct UsedAs {
  DType dtype;

  void describe(AttributeWriter& writer) const { writer.for_kernel("dtype", dtype); }
};

/// A replay only converts the parameter, and leaves gathering to the ops that use it.
const BuiltIn<UsedAs> kUse({.name = "fully_shard",
                            .gradient = pass_gradient,
                            .uses = uses_nothing(),
                            .composition = [](const Tensors& x, const UsedAs& a) -> Tensors {
                              return {to(x[0], a.dtype)};
                            }},
                           {.role = Role::cast});

bool stays_whole(const ParameterState& parameter) {
  return parameter.gatherer && parameter.gatherer->stays_whole();
}

}  // namespace

KeptWeights::KeptWeights(bool regathers)
    : regathers_(regathers), outer_(std::exchange(innermost_kept_weights(), this)) {}

KeptWeights::~KeptWeights() {
  innermost_kept_weights() = outer_;
  for (const std::shared_ptr<ParameterState>& parameter : parameters_) parameter->kept = {};
}

bool KeptWeights::keeps(const ParameterState& parameter) {
  if (stays_whole(parameter)) return true;
  const KeptWeights* scope = innermost_kept_weights();
  return scope != nullptr &&
         (parameter.gatherer ? !scope->regathers_
                             : parameter.used_dtype() != parameter.stored.dtype());
}

bool KeptWeights::is_current(const ParameterState& parameter) {
  return parameter.kept.defined() && parameter.kept.dtype() == parameter.used_dtype() &&
         state_of(parameter.kept).version == state_of(parameter.stored).version;
}

void KeptWeights::prepare(const std::shared_ptr<ParameterState>& parameter) {
  if (!keeps(*parameter) || is_current(*parameter)) return;
  // A recomputation must find the same ops in both runs, whichever fills the copy.
  const Scoped<Recording> apart(RankContext::current().state<Recording>(), {});
  parameter->kept = {};
  parameter->kept = parameter->gatherer ? parameter->gatherer->whole(*parameter)
                                        : to(parameter->stored.detach(), parameter->used_dtype());
  state_of(parameter->kept).version = state_of(parameter->stored).version;
  if (!stays_whole(*parameter)) innermost_kept_weights()->parameters_.push_back(parameter);
}

DTensor KeptWeights::use(const std::shared_ptr<ParameterState>& parameter) {
  prepare(parameter);
  DTensor x = parameter->kept.detach();
  adopt_as_used(*parameter, x);
  return x;
}

void adopt_as_used(const ParameterState& parameter, const DTensor& x) {
  const DTensor& stored = parameter.stored;
  if (parameter.gatherer && should_record({stored})) {
    state_of(stored).history.node->unit = parameter.gatherer->gradients_of(parameter);
  }
  kUse.adopt({stored}, {x.dtype()}, x);
  state_of(x).version = state_of(stored).version;
}

}  // namespace tessera::detail
