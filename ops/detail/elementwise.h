#pragma once

#include "tessera/ops/detail/support.h"

namespace tessera::detail {

/// An op that the `map` primitive carries out.
struct MapDefinition {
  MapDefinition(std::string_view name, MapOp kernel, Op::RuleFunction rule) noexcept
      : op(name, rule), kernel(kernel) {}

  Op op;
  MapOp kernel;
};

/// Broadcasts the operands, and lets no pending reduction through.
Rule elementwise_rule(const Signature& call);
/// The same for an op that never decreases in its first operand, so that max and min pass.
Rule rising_rule(const Signature& call);

/// Works in the compute type of `common` and gives `result`. It records nothing.
DTensor map(const MapDefinition& definition, const Operands& operands, DType common, DType result);
inline DTensor map(const MapDefinition& definition, const Operands& operands, DType dtype) {
  return map(definition, operands, dtype, dtype);
}
/// x = op(x, other) on one mesh. `x` keeps its layout, and its storage if it has that to itself.
void map_in_place(const MapDefinition& definition, DTensor& x, const DTensor& other, DType common);

/// PyTorch's promotion: tensors without dims, and then numbers, only count if they are of a higher
/// kind (bool, integer, float) than the rest.
DType result_type(std::initializer_list<TensorOrScalar> arguments);

/// A number as a replicated tensor without dims, at full precision.
DTensor scalar_tensor(Scalar value, const DeviceMesh& mesh);

/// Two arguments as tensors, with their promoted dtype.
class Pair {
 public:
  /// Numbers are put on the mesh of the other argument, or else on that of `nearby`.
  Pair(std::string_view op, const TensorOrScalar& first, const TensorOrScalar& second,
       const DTensor* nearby = nullptr);
  Pair(const Pair&) = delete;
  Pair& operator=(const Pair&) = delete;

 private:
  DTensor numbers_[2];

 public:
  const DTensor& a;
  const DTensor& b;
  const DType dtype;
};

/// exp(a - b) * c in one pass, as `dtype`. It records nothing.
DTensor scaled_exp_difference(const DTensor& a, const DTensor& b, const TensorOrScalar& c,
                              DType dtype);

/// The arithmetic that in-place ops share with the others.
extern const MapDefinition kAdd;
extern const MapDefinition kSub;
extern const MapDefinition kMul;
extern const MapDefinition kDiv;
/// For a divisor that is known to be at least 1 in size, or 0 only under a sum of zeros.
extern const MapDefinition kShrinkingDiv;

/// total + term, where one device would add `term` to the same accumulator as the terms of `total`.
/// A pending `total` so stays pending.
DTensor add_term(const DTensor& total, const DTensor& term);

/// `kMul` and `kDiv`, or their variants for a number, whose size decides if a pending sum passes.
const MapDefinition& product_of(const TensorOrScalar& a, const TensorOrScalar& b);
const MapDefinition& quotient_of(const TensorOrScalar& a, const TensorOrScalar& b);

}  // namespace tessera::detail
