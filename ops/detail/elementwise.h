#pragma once

#include "tessera/ops/detail/support.h"

namespace tessera::detail {

/// What a pointwise derivative is given: the result's gradient `g`, and those of the operands `a`,
/// `b` and `c` and of the result `y` that it asks for.
struct Point {
  DTensor g;
  DTensor a = {};
  DTensor b = {};
  DTensor c = {};
  DTensor y = {};
};
using At = const Point&;

/// The gradient of one operand of a pointwise op.
struct Derivative {
  /// Some of the letters a, b, c and y.
  std::string_view uses;
  DTensor (*of)(At p);
};

struct Pointwise {
  /// The op works in the compute type of `common`, and gives `result`.
  DType common;
  DType result;
  bool in_place = false;

  void describe(AttributeWriter& writer) const {
    writer.for_rule("dtype", result);
    writer.for_rule("in_place", in_place);
    writer.for_kernel("common", common);
  }
};

/// An op that the `map` primitive carries out.
class MapDefinition : public BuiltIn<Pointwise> {
 public:
  /// With a derivative for each operand, or none for an op that gives bool.
  MapDefinition(std::string_view name, MapOp kernel, Op::RuleFunction rule,
                std::vector<Derivative> derivatives = {});
  /// For a fused op, which is differentiated as its `composition` of `a`, `b` and `c`.
  MapDefinition(std::string_view name, MapOp kernel, DTensor (*composition)(At p));

  MapOp kernel() const { return kernel_; }

 private:
  MapOp kernel_;
};

/// The derivatives of a sum by its terms, and of a step function.
extern const Derivative kSame;
extern const Derivative kFlat;

/// Broadcasts the operands, and lets no pending reduction through.
Rule elementwise_rule(const Signature& call);
/// The same for an op that never decreases in its first operand, so that max and min pass.
Rule rising_rule(const Signature& call);

inline DTensor map(const MapDefinition& definition, const OpOperands& operands, DType dtype) {
  return definition(operands, {dtype, dtype});
}

/// A pointwise op of one or two operands, in real ops on their parts.
DTensor complex_unary(const MapDefinition& definition, const DTensor& z);
DTensor complex_binary(const MapDefinition& definition, const DTensor& a, const DTensor& b,
                       DType dtype);

inline DTensor unary(const MapDefinition& definition, const DTensor& x) {
  if (is_complex(x.dtype())) return complex_unary(definition, x);
  const DType dtype = needs_floats(definition.kernel()) ? floating_type(x.dtype()) : x.dtype();
  if (dtype == DType::boolean && definition.kernel() != MapOp::sign) {
    fail("{}: it is not defined for bool; convert with to()", definition.name());
  }
  return map(definition, {x}, dtype);
}

/// `x` in its compute type, so that the steps of a composition round only once.
inline DTensor widened(const DTensor& x) { return as_type(x, compute_type(x.dtype())); }

/// PyTorch's promotion: tensors without dims, and then numbers, only count if they are of a higher
/// kind (bool, integer, float) than the rest.
DType result_type(std::initializer_list<TensorOrScalar> arguments);

/// A number as a replicated tensor without dims, at full precision.
DTensor scalar_tensor(Scalar value, const DeviceMesh& mesh);

/// Two arguments as tensors, with their promoted dtype.
class Pair {
 public:
  /// Numbers are put on the mesh of the other argument, or else on that of `nearby`. Their values
  /// stay on the host and reach a GPU as a kernel's argument, so only pointwise ops and `to` take
  /// them.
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

/// exp(a - b) * c in one pass, as `dtype`.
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
