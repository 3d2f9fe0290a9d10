#include "tessera/ops/unary.h"

#include <numbers>

#include "tessera/ops/binary.h"
#include "tessera/ops/comparison.h"
#include "tessera/ops/detail/elementwise.h"
#include "tessera/ops/factories.h"

namespace tessera {
namespace {

using namespace detail;

Rule linear_rule(const Signature& call) { return elementwise_rule(call).linear_in({0}); }

// Each is of an operand `a` and a gradient `b`.
const MapDefinition kReluBackward("relu_backward", MapOp::relu_backward,
                                  [](At p) { return where(p.a <= 0, 0, p.b); });
const MapDefinition kSiluBackward("silu_backward", MapOp::silu_backward, [](At p) {
  const DTensor s = sigmoid(p.a);
  return p.b * s * (1 + p.a * (1 - s));
});
const MapDefinition kGeluBackward("gelu_backward", MapOp::gelu_backward, [](At p) {
  constexpr double kSqrtHalf = std::numbers::sqrt2 / 2;
  const DTensor density = kSqrtHalf * std::numbers::inv_sqrtpi * exp(-0.5 * p.a * p.a);
  return p.b * (0.5 * (1 + erf(p.a * kSqrtHalf)) + p.a * density);
});
const MapDefinition kGeluTanhBackward("gelu_tanh_backward", MapOp::gelu_tanh_backward, [](At p) {
  constexpr double kSqrtTwoOverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  constexpr double kCubic = 0.044715;
  const DTensor squared = p.a * p.a;
  const DTensor t = tanh(kSqrtTwoOverPi * p.a * (1 + kCubic * squared));
  return p.b * 0.5 * (1 + t + p.a * (1 - t * t) * (kSqrtTwoOverPi * (1 + 3 * kCubic * squared)));
});

// A function passes max and min only if it rises everywhere: sqrt and log are NaN for a negative
// term that the maximum would have hidden.
// clang-format off
const MapDefinition kNeg("neg", MapOp::neg, linear_rule, {{"", [](At p) { return -p.g; }}});
const MapDefinition kAbs("abs", MapOp::abs, elementwise_rule, {{"a", [](At p) { return p.g * sign(p.a); }}});
const MapDefinition kSign("sign", MapOp::sign, elementwise_rule, {kFlat});
const MapDefinition kFloor("floor", MapOp::floor, rising_rule, {kFlat});
const MapDefinition kReciprocal("reciprocal", MapOp::reciprocal, elementwise_rule,
                                {{"y", [](At p) { return -p.g * (p.y * p.y); }}});
const MapDefinition kSqrt("sqrt", MapOp::sqrt, elementwise_rule, {{"y", [](At p) { return p.g / (2 * p.y); }}});
const MapDefinition kRsqrt("rsqrt", MapOp::rsqrt, elementwise_rule,
                           {{"y", [](At p) { return -0.5 * p.g * (p.y * p.y * p.y); }}});
const MapDefinition kExp("exp", MapOp::exp, rising_rule, {{"y", [](At p) { return p.g * p.y; }}});
const MapDefinition kExpm1("expm1", MapOp::expm1, rising_rule, {{"y", [](At p) { return p.g * (p.y + 1); }}});
const MapDefinition kLog("log", MapOp::log, elementwise_rule, {{"a", [](At p) { return p.g / p.a; }}});
const MapDefinition kLog1p("log1p", MapOp::log1p, elementwise_rule, {{"a", [](At p) { return p.g / (p.a + 1); }}});
const MapDefinition kSin("sin", MapOp::sin, elementwise_rule, {{"a", [](At p) { return p.g * cos(p.a); }}});
const MapDefinition kCos("cos", MapOp::cos, elementwise_rule, {{"a", [](At p) { return p.g * -sin(p.a); }}});
const MapDefinition kTanh("tanh", MapOp::tanh, rising_rule, {{"y", [](At p) { return p.g * (1 - p.y * p.y); }}});
const MapDefinition kErf("erf", MapOp::erf, rising_rule,
                         {{"a", [](At p) { return p.g * (2 * std::numbers::inv_sqrtpi * exp(-(p.a * p.a))); }}});
const MapDefinition kSigmoid("sigmoid", MapOp::sigmoid, rising_rule,
                             {{"y", [](At p) { return p.g * (p.y * (1 - p.y)); }}});
const MapDefinition kRelu("relu", MapOp::relu, rising_rule,
                          {{"y", [](At p) { return map(kReluBackward, {p.y, p.g}, p.g.dtype()); }}});
const MapDefinition kSilu("silu", MapOp::silu, elementwise_rule,
                          {{"a", [](At p) { return map(kSiluBackward, {p.a, p.g}, p.g.dtype()); }}});
const MapDefinition kGelu("gelu", MapOp::gelu, elementwise_rule,
                          {{"a", [](At p) { return map(kGeluBackward, {p.a, p.g}, p.g.dtype()); }}});
const MapDefinition kGeluTanh("gelu_tanh", MapOp::gelu_tanh, elementwise_rule,
                              {{"a", [](At p) { return map(kGeluTanhBackward, {p.a, p.g}, p.g.dtype()); }}});
// clang-format on

const BuiltIn<Pointwise> kTo({
                                 .name = "to",
                                 .rule = [](const Signature& call) -> Rule {
                                   return elementwise_rule(call).rearranges({0}).may_widen();
                                 },
                                 .kernel =
                                     [](const Call& call, const Pointwise& a) {
                                       return call[0].to(a.result).to(call.device());
                                     },
                                 .gradient = pass_gradient,
                                 .uses = uses_nothing(),
                             },
                             {.role = Role::cast});

/// A new tensor with the values and the layout of its operand, which so needs no plan.
BuiltIn<> copy_by(std::string_view name, Tensor (*copy)(const Tensor&)) {
  const auto composition = [copy](const Tensors& x, NoAttributes) -> Tensors {
    const TensorState& source = state_of(x[0]);
    const DTensor y = x[0].detach();
    state_of(y).shard = copy(source.shard);
    // A real copy is a value of its own, which must not follow a parameter.
    if (state_of(y).shard.bytes() == source.shard.bytes()) state_of(y).recipe = source.recipe;
    return {y};
  };
  return BuiltIn<>(
      {.name = name, .gradient = pass_gradient, .uses = uses_nothing(), .composition = composition},
      {.role = Role::cast});
}

const BuiltIn<> kAlias = copy_by("alias", [](const Tensor& x) { return x; });
const BuiltIn<> kClone = copy_by("clone", [](const Tensor& x) { return x.clone(); });
const BuiltIn<> kContiguous = copy_by("contiguous", [](const Tensor& x) { return x.contiguous(); });

}  // namespace

DTensor neg(const DTensor& x) { return unary(kNeg, x); }
DTensor abs(const DTensor& x) { return unary(kAbs, x); }
DTensor sign(const DTensor& x) { return unary(kSign, x); }
DTensor floor(const DTensor& x) { return unary(kFloor, x); }
DTensor square(const DTensor& x) { return pow(x, 2); }
DTensor reciprocal(const DTensor& x) { return unary(kReciprocal, x); }
DTensor sqrt(const DTensor& x) { return unary(kSqrt, x); }
DTensor rsqrt(const DTensor& x) { return unary(kRsqrt, x); }
DTensor exp(const DTensor& x) { return unary(kExp, x); }
DTensor expm1(const DTensor& x) { return unary(kExpm1, x); }
DTensor log(const DTensor& x) { return unary(kLog, x); }
DTensor log1p(const DTensor& x) { return unary(kLog1p, x); }
DTensor sin(const DTensor& x) { return unary(kSin, x); }
DTensor cos(const DTensor& x) { return unary(kCos, x); }
DTensor tanh(const DTensor& x) { return unary(kTanh, x); }
DTensor erf(const DTensor& x) { return unary(kErf, x); }
DTensor sigmoid(const DTensor& x) { return unary(kSigmoid, x); }
DTensor relu(const DTensor& x) { return unary(kRelu, x); }
DTensor silu(const DTensor& x) { return unary(kSilu, x); }
DTensor gelu(const DTensor& x, const GeluOptions& options) {
  return options.approximate ? unary(kGeluTanh, x) : unary(kGelu, x);
}

DTensor to(const DTensor& x, DType dtype) {
  if (is_complex(x.dtype()) && !is_complex(dtype))
    fail("to: {} cannot hold {}; take real() or abs() first", dtype, x.dtype());
  return dtype == x.dtype() ? kAlias({x}) : kTo({x}, {dtype, dtype});
}

DTensor clone(const DTensor& x) { return kClone({x}); }

DTensor contiguous(const DTensor& x) { return kContiguous({x}); }

}  // namespace tessera
