#pragma once

#include "tessera/dtensor/op_definition.h"

namespace tessera::detail {

using Tensors = std::vector<DTensor>;
using Role = OpTraits::Role;

/// An op of the library. It is defined as a user's is, but its kernel runs on `meta` too.
template <class A = NoAttributes>
class BuiltIn : public OpDefinition<A> {
 public:
  explicit BuiltIn(typename OpDefinition<A>::Parts parts, OpTraits traits = {})
      : OpDefinition<A>(std::move(parts), (traits.is_built_in = true, traits)) {}

  using OpDefinition<A>::erased;

  /// The result may take the storage of the first operand, which the caller then assigns to.
  DTensor in_place(const OpOperands& operands, const A& attributes) const {
    return erased().apply(operands, &attributes, nullptr, true);
  }
  void adopt(const OpOperands& operands, const A& attributes, const DTensor& result) const {
    erased().adopt(operands, &attributes, {&result, 1});
  }
};

/// The `uses` of a gradient that reads nothing from the forward call.
inline std::vector<GradientUses> uses_nothing() { return {GradientUses{}}; }

/// The gradient of an op whose result has the values of its first operand.
inline constexpr auto pass_gradient = [](const OpBackward& backward, const auto& /*attributes*/) {
  Gradients gradients(backward.operands());
  gradients[0] = backward.grad();
  return gradients;
};

/// The attributes of an op that has just a dim.
struct Along {
  int dim;

  void describe(AttributeWriter& writer) const { writer.for_rule("dim", dim); }
};

}  // namespace tessera::detail
