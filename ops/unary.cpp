#include "tessera/ops/unary.h"

#include <numbers>

#include "tessera/dtensor/detail/recipe.h"
#include "tessera/ops/binary.h"
#include "tessera/ops/comparison.h"
#include "tessera/ops/detail/elementwise.h"
#include "tessera/ops/factories.h"

namespace tessera {
namespace {

using namespace detail;

/// An op of one operand, whose derivative needs that operand, the result or neither.
struct Unary {
  enum class Saves : uint8_t { nothing, operand, result };
  using Derivative = DTensor (*)(const DTensor& grad, const DTensor& saved);

  DTensor operator()(const DTensor& x) const {
    const std::string_view name = definition.op.name();
    const DType dtype = needs_floats(definition.kernel) ? floating_type(x.dtype()) : x.dtype();
    if (dtype == DType::boolean && definition.kernel != MapOp::sign) {
      fail("{}: it is not defined for bool; convert with to()", name);
    }
    DTensor y = map(definition, {x}, dtype);
    if (should_record({x})) {
      const SavedTensor saved(saves == Saves::operand ? x : saves == Saves::result ? y : DTensor());
      record(name, {y}, {x}, [this, saved](const Backward& backward) {
        return Gradients{derivative(backward.grad(), saved.get())};
      });
    }
    return y;
  }

  MapDefinition definition;
  Saves saves;
  Derivative derivative;
};
using enum Unary::Saves;
using Arg = const DTensor&;

Rule linear_rule(const Signature& call) { return elementwise_rule(call).linear_in({0}); }

DTensor flat(Arg g, Arg /*saved*/) { return zeros_like(g); }

const MapDefinition kSiluBackward("silu_backward", MapOp::silu_backward, elementwise_rule);
const MapDefinition kGeluBackward("gelu_backward", MapOp::gelu_backward, elementwise_rule);
const MapDefinition kGeluTanhBackward("gelu_tanh_backward", MapOp::gelu_tanh_backward,
                                      elementwise_rule);

// A function passes max and min only if it rises everywhere: sqrt and log are NaN for a negative
// term that the maximum would have hidden.
// clang-format off
const Unary kNeg{{"neg", MapOp::neg, linear_rule}, nothing, [](Arg g, Arg) { return -g; }};
const Unary kAbs{{"abs", MapOp::abs, elementwise_rule}, operand, [](Arg g, Arg x) { return g * sign(x); }};
const Unary kSign{{"sign", MapOp::sign, elementwise_rule}, nothing, flat};
const Unary kFloor{{"floor", MapOp::floor, rising_rule}, nothing, flat};
const Unary kReciprocal{{"reciprocal", MapOp::reciprocal, elementwise_rule}, result,
                        [](Arg g, Arg y) { return -g * (y * y); }};
const Unary kSqrt{{"sqrt", MapOp::sqrt, elementwise_rule}, result, [](Arg g, Arg y) { return g / (2 * y); }};
const Unary kRsqrt{{"rsqrt", MapOp::rsqrt, elementwise_rule}, result,
                   [](Arg g, Arg y) { return -0.5 * g * (y * y * y); }};
const Unary kExp{{"exp", MapOp::exp, rising_rule}, result, [](Arg g, Arg y) { return g * y; }};
const Unary kExpm1{{"expm1", MapOp::expm1, rising_rule}, result, [](Arg g, Arg y) { return g * (y + 1); }};
const Unary kLog{{"log", MapOp::log, elementwise_rule}, operand, [](Arg g, Arg x) { return g / x; }};
const Unary kLog1p{{"log1p", MapOp::log1p, elementwise_rule}, operand, [](Arg g, Arg x) { return g / (x + 1); }};
const Unary kSin{{"sin", MapOp::sin, elementwise_rule}, operand, [](Arg g, Arg x) { return g * cos(x); }};
const Unary kCos{{"cos", MapOp::cos, elementwise_rule}, operand, [](Arg g, Arg x) { return g * -sin(x); }};
const Unary kTanh{{"tanh", MapOp::tanh, rising_rule}, result, [](Arg g, Arg y) { return g * (1 - y * y); }};
const Unary kErf{{"erf", MapOp::erf, rising_rule}, operand,
                 [](Arg g, Arg x) { return g * (2 * std::numbers::inv_sqrtpi * exp(-(x * x))); }};
const Unary kSigmoid{{"sigmoid", MapOp::sigmoid, rising_rule}, result,
                     [](Arg g, Arg y) { return g * (y * (1 - y)); }};
const Unary kRelu{{"relu", MapOp::relu, rising_rule}, result, [](Arg g, Arg y) { return where(y <= 0, 0, g); }};
const Unary kSilu{{"silu", MapOp::silu, elementwise_rule}, operand,
                  [](Arg g, Arg x) { return map(kSiluBackward, {x, g}, g.dtype()); }};
const Unary kGelu{{"gelu", MapOp::gelu, elementwise_rule}, operand,
                  [](Arg g, Arg x) { return map(kGeluBackward, {x, g}, g.dtype()); }};
const Unary kGeluTanh{{"gelu_tanh", MapOp::gelu_tanh, elementwise_rule}, operand,
                      [](Arg g, Arg x) { return map(kGeluTanhBackward, {x, g}, g.dtype()); }};
// clang-format on

const Op kTo("to", [](const Signature& call) {
  return elementwise_rule(call).rearranges({0}).may_widen();
});

DTensor copied(std::string_view name, const DTensor& x, const Tensor& shard) {
  DTensor y = x.detach();
  state_of(y).shard = shard;
  // A real copy is a value of its own, which must not follow a parameter.
  if (shard.bytes() == state_of(x).shard.bytes()) state_of(y).recipe = state_of(x).recipe;
  if (should_record({x})) {
    record_view(name, {y}, x, [](const Backward& backward) { return backward.grads; });
  }
  return y;
}

}  // namespace

DTensor neg(const DTensor& x) { return kNeg(x); }
DTensor abs(const DTensor& x) { return kAbs(x); }
DTensor sign(const DTensor& x) { return kSign(x); }
DTensor floor(const DTensor& x) { return kFloor(x); }
DTensor square(const DTensor& x) { return pow(x, 2); }
DTensor reciprocal(const DTensor& x) { return kReciprocal(x); }
DTensor sqrt(const DTensor& x) { return kSqrt(x); }
DTensor rsqrt(const DTensor& x) { return kRsqrt(x); }
DTensor exp(const DTensor& x) { return kExp(x); }
DTensor expm1(const DTensor& x) { return kExpm1(x); }
DTensor log(const DTensor& x) { return kLog(x); }
DTensor log1p(const DTensor& x) { return kLog1p(x); }
DTensor sin(const DTensor& x) { return kSin(x); }
DTensor cos(const DTensor& x) { return kCos(x); }
DTensor tanh(const DTensor& x) { return kTanh(x); }
DTensor erf(const DTensor& x) { return kErf(x); }
DTensor sigmoid(const DTensor& x) { return kSigmoid(x); }
DTensor relu(const DTensor& x) { return kRelu(x); }
DTensor silu(const DTensor& x) { return kSilu(x); }
DTensor gelu(const DTensor& x, const GeluOptions& options) {
  return options.approximate ? kGeluTanh(x) : kGelu(x);
}

DTensor to(const DTensor& x, DType dtype) {
  if (dtype == x.dtype()) return copied("to", x, state_of(x).shard);
  const Call call(kTo, {x}, {attribute(dtype), 0});
  DTensor y = call.wrap(call[0].to(dtype));
  inherit_recipe(y, x, [dtype](const DTensor& again) { return to(again, dtype); });
  if (should_record({x})) {
    record_view("to", {y}, x, [](const Backward& backward) { return backward.grads; });
  }
  return y;
}

DTensor clone(const DTensor& x) { return copied("clone", x, state_of(x).shard.clone()); }

DTensor contiguous(const DTensor& x) {
  return copied("contiguous", x, state_of(x).shard.contiguous());
}

}  // namespace tessera
