#include "tessera/ops/binary.h"

#include <cmath>

#include "tessera/dtensor/detail/composition.h"
#include "tessera/ops/comparison.h"
#include "tessera/ops/detail/elementwise.h"
#include "tessera/ops/factories.h"
#include "tessera/ops/unary.h"

namespace tessera {
namespace detail {

namespace {

using Guard = Rule::Guard;

constexpr Derivative kNegated{"", [](At p) { return -p.g; }};
constexpr Derivative kTimesB{"b", [](At p) { return p.g * p.b; }};
constexpr Derivative kTimesA{"a", [](At p) { return p.g * p.a; }};
constexpr Derivative kOverB{"b", [](At p) { return p.g / p.b; }};
constexpr Derivative kByDivisor{"ab", [](At p) { return -p.g * (p.a / p.b / p.b); }};

// The terms of a floating sum can be huge and of opposite signs where the sum is small. A replica
// that is added to one of them is rounded away, and a large factor makes them overflow.
template <Guard guard>
Rule sum_rule(const Signature& call) {
  return elementwise_rule(call).linear_in({0, 1}).guarded(guard);
}

// A product is linear in one factor at a time: the sum of a_i * b_i is not the product of the sums.
template <bool shrinks>
Rule product_rule(const Signature& call) {
  Rule rule = elementwise_rule(call);
  rule.commutes_with(ReduceOp::prod, {0, 1})
      .guarded(Guard::strict_only)
      .linear_in({0})
      .linear_in({1});
  return shrinks ? rule : rule.guarded(Guard::strict_only);
}

template <Guard guard>
Rule quotient_rule(const Signature& call) {
  return elementwise_rule(call).linear_in({0}).guarded(guard);
}

}  // namespace

const MapDefinition kAdd("add", MapOp::add, sum_rule<Guard::all_pending>, {kSame, kSame});
const MapDefinition kSub("sub", MapOp::sub, sum_rule<Guard::all_pending>, {kSame, kNegated});
const MapDefinition kMul("mul", MapOp::mul, product_rule<false>, {kTimesB, kTimesA});
const MapDefinition kDiv("div", MapOp::div, quotient_rule<Guard::strict_only>,
                         {kOverB, kByDivisor});
const MapDefinition kShrinkingDiv("div", MapOp::div, quotient_rule<Guard::none>,
                                  {kOverB, kByDivisor});

namespace {

const MapDefinition kAddTerm("add", MapOp::add, sum_rule<Guard::first_pending>, {kSame, kSame});
const MapDefinition kShrinkingMul("mul", MapOp::mul, product_rule<true>, {kTimesB, kTimesA});
// Infinity times terms of mixed sign, or times the zeros of a rank that has none, adds up to NaN.
// So these reduce first even in strict mode.
const MapDefinition kMulOfTotal("mul", MapOp::mul, elementwise_rule, {kTimesB, kTimesA});
const MapDefinition kDivOfTotal("div", MapOp::div, elementwise_rule, {kOverB, kByDivisor});

/// The size of a number as a kernel on `x` sees it.
double magnitude_beside(const TensorOrScalar& number, const TensorOrScalar& x) {
  const bool is_wide = x.tensor() && x.tensor()->defined() && x.tensor()->dtype() == DType::float64;
  const double value = number.scalar().real();
  return std::abs(is_wide ? value : static_cast<float>(value));
}

}  // namespace

const MapDefinition& product_of(const TensorOrScalar& a, const TensorOrScalar& b) {
  if (a.tensor() && b.tensor()) return kMul;
  const double factor = a.tensor() ? magnitude_beside(b, a) : magnitude_beside(a, b);
  if (factor <= 1) return kShrinkingMul;
  return std::isinf(factor) ? kMulOfTotal : kMul;
}

const MapDefinition& quotient_of(const TensorOrScalar& a, const TensorOrScalar& b) {
  if (b.tensor()) return kDiv;
  const double divisor = magnitude_beside(b, a);
  if (divisor >= 1) return kShrinkingDiv;
  return divisor == 0 ? kDivOfTotal : kDiv;
}

DTensor add_term(const DTensor& total, const DTensor& term) {
  if (is_complex(total.dtype()) || is_complex(term.dtype())) return total + term;
  return map(kAddTerm, {total, term}, result_type({total, term}));
}

}  // namespace detail

namespace {

using namespace detail;

/// Each of the two rises in both operands, and joins a pending reduction of its own kind.
template <ReduceOp own, ReduceOp other>
Rule extreme_rule(const Signature& call) {
  return elementwise_rule(call)
      .commutes_with(own, {0, 1})
      .commutes_with(other, {0})
      .commutes_with(other, {1});
}

/// The gradient of an operand: all of it where it wins, and half in a tie.
DTensor share(At p, const DTensor& loses) {
  return where(loses, 0, where(p.a == p.b, p.g / 2, p.g));
}

constexpr Derivative kUnlessALess{"ab", [](At p) { return share(p, p.a < p.b); }};
constexpr Derivative kUnlessBLess{"ab", [](At p) { return share(p, p.b < p.a); }};

const MapDefinition kMaximum("maximum", MapOp::maximum, extreme_rule<ReduceOp::max, ReduceOp::min>,
                             {kUnlessALess, kUnlessBLess});
const MapDefinition kMinimum("minimum", MapOp::minimum, extreme_rule<ReduceOp::min, ReduceOp::max>,
                             {kUnlessBLess, kUnlessALess});

// Where the formulas give 0 * inf, the function is flat. The base is masked too, so that no NaN
// reaches a second gradient.
DTensor by_base(At p) {
  const DTensor base = where(logical_and(p.b == 0, logical_not(abs(p.a) > 0)), 1, p.a);
  return p.g * (p.b * pow(base, p.b - 1));
}

DTensor by_exponent(At p) {
  const DTensor base = where(logical_and(p.a == 0, p.b >= 0), 1, as_type(p.a, p.g.dtype()));
  return p.g * (pow(base, p.b) * log(base));
}

const MapDefinition kPow("pow", MapOp::pow, elementwise_rule,
                         {{"ab", by_base}, {"ab", by_exponent}});
const MapDefinition kFloorDivide("floor_divide", MapOp::floor_divide, elementwise_rule,
                                 {kFlat, kFlat});
const MapDefinition kRemainder("remainder", MapOp::remainder, elementwise_rule,
                               {kSame, {"ab", [](At p) { return -p.g * floor_divide(p.a, p.b); }}});

/// Of the gate `a`, the other factor `b` and a gradient `c`.
const MapDefinition kSwigluBackward("swiglu_backward", MapOp::swiglu_backward, [](At p) {
  const DTensor s = sigmoid(p.a);
  return p.b * p.c * s * (1 + p.a * (1 - s));
});
const MapDefinition kSwiglu("swiglu", MapOp::swiglu, elementwise_rule,
                            {{"ab",
                              [](At p) {
                                return map(kSwigluBackward, {p.a, p.b, p.g}, p.g.dtype());
                              }},
                             {"a", [](At p) {
                                return map(kSwiglu, {p.a, p.g}, p.g.dtype());
                              }}});

struct Bounds : ClampOptions {
  void describe(AttributeWriter& writer) const {
    if (min) writer.for_kernel("min", *min);
    if (max) writer.for_kernel("max", *max);
  }
};

/// Unlike `maximum` and `minimum`, it passes all of the gradient at a bound.
const BuiltIn<Bounds> kClamp({
    .name = "clamp",
    .gradient = [](const OpBackward& backward, const Bounds& bounds) -> Gradients {
      const DTensor x = backward.operand(0);
      const DTensor above =
          bounds.min ? where(x >= *bounds.min, backward.grad(), 0) : backward.grad();
      return {bounds.max ? where(x <= *bounds.max, above, 0) : above};
    },
    .uses = {{.operands = {0}}},
    .composition = [](const Tensors& x, const Bounds& bounds) -> Tensors {
      const DTensor raised = bounds.min ? maximum(x[0], *bounds.min) : x[0];
      return {bounds.max ? minimum(raised, *bounds.max) : raised};
    },
});

[[gnu::flatten]] DTensor binary(const MapDefinition& definition, const Pair& in) {
  if (is_complex(in.dtype)) [[unlikely]] {
    return complex_binary(definition, in.a, in.b, in.dtype);
  }
  return map(definition, {in.a, in.b},
             needs_floats(definition.kernel()) ? floating_type(in.dtype) : in.dtype);
}

DTensor division(const MapDefinition& definition, const Pair& in) {
  const std::string_view op = definition.name();
  if (in.dtype == DType::boolean) fail("{}: it is not defined for bool; convert with to()", op);
  if (!is_inexact(in.dtype)) {
    refuse_any(in.b == 0, text("{}: an integer divisor is 0; mask it first, or divide floats", op));
  }
  return binary(definition, in);
}

}  // namespace

DTensor add(const TensorOrScalar& a, const TensorOrScalar& b) {
  return binary(kAdd, {"add", a, b});
}

DTensor sub(const TensorOrScalar& a, const TensorOrScalar& b) {
  const Pair in("sub", a, b);
  if (in.dtype == DType::boolean) {
    fail("sub: it is not defined for bool; use ne, or convert with to()");
  }
  return binary(kSub, in);
}

DTensor mul(const TensorOrScalar& a, const TensorOrScalar& b) {
  return binary(product_of(a, b), {"mul", a, b});
}

DTensor div(const TensorOrScalar& a, const TensorOrScalar& b) {
  return binary(quotient_of(a, b), {"div", a, b});
}

DTensor floor_divide(const TensorOrScalar& a, const TensorOrScalar& b) {
  return division(kFloorDivide, {"floor_divide", a, b});
}

DTensor remainder(const TensorOrScalar& a, const TensorOrScalar& b) {
  return division(kRemainder, {"remainder", a, b});
}

DTensor pow(const TensorOrScalar& base, const TensorOrScalar& exponent) {
  const DTensor* x = base.tensor();
  if (x && x->defined() && !exponent.tensor() && exponent.scalar().real() == 2 &&
      x->dtype() == result_type({base, exponent})) {
    return *x * *x;
  }
  const Pair in("pow", base, exponent);
  if (!exponent.tensor()) {
    const double power = exponent.scalar().real();
    if (power < 0 && !is_inexact(in.dtype)) {
      fail("pow: {} has no negative powers such as {}; convert with to()", in.dtype, power);
    }
  }
  return binary(kPow, in);
}

DTensor maximum(const TensorOrScalar& a, const TensorOrScalar& b) {
  return binary(kMaximum, {"maximum", a, b});
}

DTensor minimum(const TensorOrScalar& a, const TensorOrScalar& b) {
  return binary(kMinimum, {"minimum", a, b});
}

DTensor swiglu(const DTensor& gate, const DTensor& up) {
  return binary(kSwiglu, {"swiglu", gate, up});
}

DTensor lerp(const DTensor& start, const DTensor& end, const TensorOrScalar& weight) {
  const Composition steps("lerp");
  require_floating("lerp", start);
  const Pair in("lerp", start, weight);
  broadcast_shapes("lerp", broadcast_shapes("lerp", start.shape(), end.shape()), in.b.shape());
  // From the nearer end, so that weights of 0 and 1 are exact.
  const DTensor gap = end - start;
  const DTensor from_start = start + gap * weight;
  return where(in.b < 0.5, from_start, as_type(end - gap * (1 - in.b), from_start.dtype()));
}

DTensor clamp(const DTensor& x, const ClampOptions& bounds) {
  if (!bounds.min && !bounds.max) fail("clamp: give a min, a max or both");
  return kClamp({x}, {bounds});
}

DTensor clamp(const DTensor& x, std::optional<Scalar> min, std::optional<Scalar> max) {
  return clamp(x, {.min = min, .max = max});
}

}  // namespace tessera
