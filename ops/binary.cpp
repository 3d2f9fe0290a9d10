#include "tessera/ops/binary.h"

#include <cmath>

#include "tessera/dtensor/detail/composition.h"
#include "tessera/ops/comparison.h"
#include "tessera/ops/detail/elementwise.h"
#include "tessera/ops/factories.h"
#include "tessera/ops/unary.h"

namespace tessera {
namespace detail {

// The terms of a floating sum can be huge and of opposite signs where the sum is small. A replica
// that is added to one of them is rounded away, and a large factor makes them overflow.
const MapDefinition kAdd("add", MapOp::add, [](const Signature& call) {
  return elementwise_rule(call).linear_in({0, 1}).guarded(Rule::Guard::all_pending);
});
const MapDefinition kSub("sub", MapOp::sub, [](const Signature& call) {
  return elementwise_rule(call).linear_in({0, 1}).guarded(Rule::Guard::all_pending);
});
// A product is linear in one factor at a time: the sum of a_i * b_i is not the product of the sums.
const MapDefinition kMul("mul", MapOp::mul, [](const Signature& call) {
  return elementwise_rule(call)
      .linear_in({0})
      .linear_in({1})
      .commutes_with(ReduceOp::prod, {0, 1})
      .guarded(Rule::Guard::strict_only);
});
const MapDefinition kDiv("div", MapOp::div, [](const Signature& call) {
  return elementwise_rule(call).linear_in({0}).guarded(Rule::Guard::strict_only);
});
const MapDefinition kShrinkingDiv("div", MapOp::div, [](const Signature& call) {
  return elementwise_rule(call).linear_in({0});
});

namespace {

const MapDefinition kShrinkingMul("mul", MapOp::mul, [](const Signature& call) {
  return elementwise_rule(call)
      .commutes_with(ReduceOp::prod, {0, 1})
      .guarded(Rule::Guard::strict_only)
      .linear_in({0})
      .linear_in({1});
});
// Infinity times terms of mixed sign, or times the zeros of a rank that has none, adds up to NaN.
// So these reduce first even in strict mode.
const MapDefinition kMulOfTotal("mul", MapOp::mul, elementwise_rule);
const MapDefinition kDivOfTotal("div", MapOp::div, elementwise_rule);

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

}  // namespace detail

namespace {

using namespace detail;
using Arg = const DTensor&;

// Each rises in both operands, and joins a pending reduction of its own kind.
const MapDefinition kMaximum("maximum", MapOp::maximum, [](const Signature& call) {
  return elementwise_rule(call)
      .commutes_with(ReduceOp::max, {0, 1})
      .commutes_with(ReduceOp::min, {0})
      .commutes_with(ReduceOp::min, {1});
});
const MapDefinition kMinimum("minimum", MapOp::minimum, [](const Signature& call) {
  return elementwise_rule(call)
      .commutes_with(ReduceOp::min, {0, 1})
      .commutes_with(ReduceOp::max, {0})
      .commutes_with(ReduceOp::max, {1});
});
const MapDefinition kAddTerm("add", MapOp::add, [](const Signature& call) {
  return elementwise_rule(call).linear_in({0, 1}).guarded(Rule::Guard::first_pending);
});
const MapDefinition kPow("pow", MapOp::pow, elementwise_rule);
const MapDefinition kSwiglu("swiglu", MapOp::swiglu, elementwise_rule);
const MapDefinition kSwigluBackward("swiglu_backward", MapOp::swiglu_backward, elementwise_rule);
const MapDefinition kRemainder("remainder", MapOp::remainder, elementwise_rule);
const MapDefinition kFloorDivide("floor_divide", MapOp::floor_divide, elementwise_rule);

/// The gradient of one operand, and which operands it needs.
struct Derivative {
  bool uses_a;
  bool uses_b;
  DTensor (*of)(Arg grad, Arg a, Arg b);
};

constexpr Derivative kSame{false, false, [](Arg g, Arg, Arg) { return g; }};
constexpr Derivative kFlat{false, false, [](Arg g, Arg, Arg) { return zeros_like(g); }};

DTensor binary(const MapDefinition& definition, const Pair& in, DType dtype, const Derivative& by_a,
               const Derivative& by_b) {
  DTensor y = map(definition, {in.a, in.b}, dtype);
  if (!should_record({in.a, in.b})) return y;
  const bool wants_a = in.a.needs_grad();
  const bool wants_b = in.b.needs_grad();
  const SavedTensor a((wants_a && by_a.uses_a) || (wants_b && by_b.uses_a) ? in.a : DTensor());
  const SavedTensor b((wants_a && by_a.uses_b) || (wants_b && by_b.uses_b) ? in.b : DTensor());
  record(definition.op.name(), {y}, {in.a, in.b}, [=](const Backward& backward) {
    return Gradients{backward.needs[0] ? by_a.of(backward.grad(), a.get(), b.get()) : DTensor(),
                     backward.needs[1] ? by_b.of(backward.grad(), a.get(), b.get()) : DTensor()};
  });
  return y;
}

/// The gradient for `own`: all of it where it wins, and half in a tie.
DTensor share(Arg g, Arg own, Arg other, Arg loses) {
  return where(loses, 0, where(own == other, g / 2, g));
}

void check_divisor(std::string_view op, const Pair& in) {
  if (is_floating(in.dtype)) return;
  if (in.dtype == DType::boolean) fail("{}: it is not defined for bool; convert with to()", op);
  local::refuse_any(state_of(with_nothing_pending(in.b) == 0).shard,
                    text("{}: an integer divisor is 0; mask it first, or divide floats", op));
}

}  // namespace

DTensor add(const TensorOrScalar& a, const TensorOrScalar& b) {
  const Pair in("add", a, b);
  return binary(kAdd, in, in.dtype, kSame, kSame);
}

DTensor detail::add_term(const DTensor& total, const DTensor& term) {
  const Pair in("add", total, term);
  return binary(kAddTerm, in, in.dtype, kSame, kSame);
}

DTensor sub(const TensorOrScalar& a, const TensorOrScalar& b) {
  const Pair in("sub", a, b);
  if (in.dtype == DType::boolean) {
    fail("sub: it is not defined for bool; use ne, or convert with to()");
  }
  return binary(kSub, in, in.dtype, kSame, {false, false, [](Arg g, Arg, Arg) { return -g; }});
}

DTensor mul(const TensorOrScalar& a, const TensorOrScalar& b) {
  const Pair in("mul", a, b);
  return binary(product_of(a, b), in, in.dtype,
                {false, true, [](Arg g, Arg, Arg y) { return g * y; }},
                {true, false, [](Arg g, Arg x, Arg) { return g * x; }});
}

DTensor div(const TensorOrScalar& a, const TensorOrScalar& b) {
  const Pair in("div", a, b);
  return binary(quotient_of(a, b), in, floating_type(in.dtype),
                {false, true, [](Arg g, Arg, Arg y) { return g / y; }},
                {true, true, [](Arg g, Arg x, Arg y) { return -g * (x / y / y); }});
}

DTensor floor_divide(const TensorOrScalar& a, const TensorOrScalar& b) {
  const Pair in("floor_divide", a, b);
  check_divisor("floor_divide", in);
  return binary(kFloorDivide, in, in.dtype, kFlat, kFlat);
}

DTensor remainder(const TensorOrScalar& a, const TensorOrScalar& b) {
  const Pair in("remainder", a, b);
  check_divisor("remainder", in);
  return binary(kRemainder, in, in.dtype, kSame,
                {true, true, [](Arg g, Arg x, Arg y) { return -g * floor_divide(x, y); }});
}

DTensor pow(const TensorOrScalar& base, const TensorOrScalar& exponent) {
  const Pair in("pow", base, exponent);
  if (!exponent.tensor()) {
    const double power = exponent.scalar().real();
    if (power == 2 && in.a.dtype() == in.dtype) return in.a * in.a;
    if (power < 0 && !is_floating(in.dtype)) {
      fail("pow: {} has no negative powers such as {}; convert with to()", in.dtype, power);
    }
  }
  // Where the formulas give 0 * inf, the function is flat.
  return binary(
      kPow, in, in.dtype,
      {true, true, [](Arg g, Arg x, Arg y) { return where(y == 0, 0, g * (y * pow(x, y - 1))); }},
      {true, true, [](Arg g, Arg x, Arg y) {
         return where(logical_and(x == 0, y >= 0), 0, g * (pow(x, y) * log(as_type(x, g.dtype()))));
       }});
}

DTensor maximum(const TensorOrScalar& a, const TensorOrScalar& b) {
  const Pair in("maximum", a, b);
  return binary(kMaximum, in, in.dtype,
                {true, true, [](Arg g, Arg x, Arg y) { return share(g, x, y, x < y); }},
                {true, true, [](Arg g, Arg x, Arg y) { return share(g, y, x, y < x); }});
}

DTensor minimum(const TensorOrScalar& a, const TensorOrScalar& b) {
  const Pair in("minimum", a, b);
  return binary(kMinimum, in, in.dtype,
                {true, true, [](Arg g, Arg x, Arg y) { return share(g, x, y, x > y); }},
                {true, true, [](Arg g, Arg x, Arg y) { return share(g, y, x, y > x); }});
}

DTensor swiglu(const DTensor& gate, const DTensor& up) {
  const Pair in("swiglu", gate, up);
  return binary(kSwiglu, in, floating_type(in.dtype),
                {true, true,
                 [](Arg g, Arg x, Arg y) {
                   return map(kSwigluBackward, {x, y, g}, g.dtype());
                 }},
                {true, false, [](Arg g, Arg x, Arg) {
                   return map(kSwiglu, {x, g}, g.dtype());
                 }});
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
  const Composition steps("clamp");
  if (!bounds.min && !bounds.max) fail("clamp: give a min, a max or both");
  DTensor y = unrecorded([&] {
    const DTensor raised = bounds.min ? maximum(x, *bounds.min) : x;
    return bounds.max ? minimum(raised, *bounds.max) : raised;
  });
  if (should_record({x})) {
    record("clamp", {y}, {x}, [bounds, saved = SavedTensor(x)](const Backward& backward) {
      const DTensor above =
          bounds.min ? where(saved.get() >= *bounds.min, backward.grad(), 0) : backward.grad();
      return Gradients{bounds.max ? where(saved.get() <= *bounds.max, above, 0) : above};
    });
  }
  return y;
}

}  // namespace tessera
