#include "tessera/ops/special.h"

#include <limits>
#include <numbers>

#include "tessera/dtensor/detail/composition.h"
#include "tessera/ops/binary.h"
#include "tessera/ops/comparison.h"
#include "tessera/ops/complex_numbers.h"
#include "tessera/ops/detail/elementwise.h"
#include "tessera/ops/unary.h"

namespace tessera {
namespace {

using namespace detail;

/// That of erf at zero.
constexpr double kErfSlope = 2 * std::numbers::inv_sqrtpi;

/// Unlike 1 - x * x, it keeps its digits near 1.
DTensor one_less_square(const DTensor& x) { return (1 - x) * (1 + x); }

DTensor refuse_third_order(At /*p*/) {
  fail("lgamma: it has gradients up to the second order only; detach the second");
}

/// `side` over the squared distance of (a, b) from the origin, where atan2 counts as flat.
DTensor over_squared_radius(At p, const DTensor& side) {
  const DTensor is_origin = logical_and(p.a == 0, p.b == 0);
  const DTensor radius = hypot(where(is_origin, 1, as_type(p.a, p.g.dtype())), p.b);
  return where(is_origin, 0, side / radius / radius);
}

const MapDefinition kTrigamma("trigamma", MapOp::trigamma, elementwise_rule,
                              {{"", refuse_third_order}});

// clang-format off
const MapDefinition kTan("tan", MapOp::tan, elementwise_rule,
                         {{"y", [](At p) { return p.g * (1 + p.y * p.y); }}});
const MapDefinition kAsin("asin", MapOp::asin, elementwise_rule,
                          {{"a", [](At p) { return p.g * rsqrt(one_less_square(p.a)); }}});
const MapDefinition kAcos("acos", MapOp::acos, elementwise_rule,
                          {{"a", [](At p) { return -p.g * rsqrt(one_less_square(p.a)); }}});
const MapDefinition kAtan("atan", MapOp::atan, elementwise_rule,
                          {{"a", [](At p) { return p.g / (1 + p.a * p.a); }}});
const MapDefinition kSinh("sinh", MapOp::sinh, elementwise_rule,
                          {{"a", [](At p) { return p.g * cosh(p.a); }}});
const MapDefinition kCosh("cosh", MapOp::cosh, elementwise_rule,
                          {{"a", [](At p) { return p.g * sinh(p.a); }}});
const MapDefinition kAsinh("asinh", MapOp::asinh, elementwise_rule,
                           {{"a", [](At p) { return p.g / hypot(p.a, 1); }}});
const MapDefinition kAcosh("acosh", MapOp::acosh, elementwise_rule,
                           {{"a", [](At p) { return p.g * rsqrt((p.a - 1) * (p.a + 1)); }}});
const MapDefinition kAtanh("atanh", MapOp::atanh, elementwise_rule,
                           {{"a", [](At p) { return p.g / one_less_square(p.a); }}});
const MapDefinition kExp2("exp2", MapOp::exp2, elementwise_rule,
                          {{"y", [](At p) { return p.g * p.y * std::numbers::ln2; }}});
const MapDefinition kLog2("log2", MapOp::log2, elementwise_rule,
                          {{"a", [](At p) { return p.g / (p.a * std::numbers::ln2); }}});
const MapDefinition kLog10("log10", MapOp::log10, elementwise_rule,
                           {{"a", [](At p) { return p.g / (p.a * std::numbers::ln10); }}});
const MapDefinition kErfc("erfc", MapOp::erfc, elementwise_rule,
                          {{"a", [](At p) { return p.g * (-kErfSlope * exp(-(p.a * p.a))); }}});
const MapDefinition kErfinv("erfinv", MapOp::erfinv, elementwise_rule,
                            {{"y", [](At p) { return p.g * (exp(p.y * p.y) / kErfSlope); }}});
const MapDefinition kDigamma("digamma", MapOp::digamma, elementwise_rule,
                             {{"a", [](At p) { return p.g * unary(kTrigamma, p.a); }}});
const MapDefinition kLgamma("lgamma", MapOp::lgamma, elementwise_rule,
                            {{"a", [](At p) { return p.g * unary(kDigamma, p.a); }}});
const MapDefinition kCeil("ceil", MapOp::ceil, rising_rule, {kFlat});
const MapDefinition kRound("round", MapOp::round, rising_rule, {kFlat});
const MapDefinition kTrunc("trunc", MapOp::trunc, rising_rule, {kFlat});
const MapDefinition kAtan2("atan2", MapOp::atan2, elementwise_rule,
                           {{"ab", [](At p) { return p.g * over_squared_radius(p, p.b); }},
                            {"ab", [](At p) { return -p.g * over_squared_radius(p, p.a); }}});
const MapDefinition kHypot("hypot", MapOp::hypot, elementwise_rule,
                           {{"ay", [](At p) { return p.g * (p.a / p.y); }},
                            {"by", [](At p) { return p.g * (p.b / p.y); }}});
const MapDefinition kLogaddexp("logaddexp", MapOp::logaddexp, elementwise_rule,
                               {{"ab", [](At p) { return p.g * sigmoid(p.a - p.b); }},
                                {"ab", [](At p) { return p.g * sigmoid(p.b - p.a); }}});
// clang-format on

DTensor rounded(const MapDefinition& definition, const DTensor& x) {
  if (x.dtype() == DType::boolean) {
    fail("{}: it is not defined for bool; convert with to()", definition.name());
  }
  return is_inexact(x.dtype()) ? unary(definition, x) : to(x, x.dtype());
}

DTensor of_two(const MapDefinition& definition, const TensorOrScalar& a, const TensorOrScalar& b) {
  const Pair in(definition.name(), a, b);
  return map(definition, {in.a, in.b}, floating_type(in.dtype));
}

double greatest_finite(DType dtype) {
  if (dtype == DType::float16) return 0x1.ffcp15;
  if (dtype == DType::bfloat16) return 0x1.fep127;
  return dtype == DType::float32 ? std::numeric_limits<float>::max()
                                 : std::numeric_limits<double>::max();
}

}  // namespace

DTensor tan(const DTensor& x) { return unary(kTan, x); }
DTensor asin(const DTensor& x) { return unary(kAsin, x); }
DTensor acos(const DTensor& x) { return unary(kAcos, x); }
DTensor atan(const DTensor& x) { return unary(kAtan, x); }
DTensor sinh(const DTensor& x) { return unary(kSinh, x); }
DTensor cosh(const DTensor& x) { return unary(kCosh, x); }
DTensor asinh(const DTensor& x) { return unary(kAsinh, x); }
DTensor acosh(const DTensor& x) { return unary(kAcosh, x); }
DTensor atanh(const DTensor& x) { return unary(kAtanh, x); }
DTensor exp2(const DTensor& x) { return unary(kExp2, x); }
DTensor log2(const DTensor& x) { return unary(kLog2, x); }
DTensor log10(const DTensor& x) { return unary(kLog10, x); }
DTensor erfc(const DTensor& x) { return unary(kErfc, x); }
DTensor erfinv(const DTensor& x) { return unary(kErfinv, x); }
DTensor lgamma(const DTensor& x) { return unary(kLgamma, x); }
DTensor ceil(const DTensor& x) { return rounded(kCeil, x); }
DTensor round(const DTensor& x) { return rounded(kRound, x); }
DTensor trunc(const DTensor& x) { return rounded(kTrunc, x); }

DTensor atan2(const TensorOrScalar& y, const TensorOrScalar& x) { return of_two(kAtan2, y, x); }
DTensor hypot(const TensorOrScalar& a, const TensorOrScalar& b) { return of_two(kHypot, a, b); }
DTensor logaddexp(const TensorOrScalar& a, const TensorOrScalar& b) {
  return of_two(kLogaddexp, a, b);
}

DTensor nan_to_num(const DTensor& x, const NanToNumOptions& options) {
  const Composition steps("nan_to_num");
  if (is_complex(x.dtype())) return view_as_complex(nan_to_num(view_as_real(x), options));
  if (!is_floating(x.dtype())) return to(x, x.dtype());
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const double greatest = greatest_finite(x.dtype());
  const DTensor values = with_nothing_pending(x);
  DTensor y = where(isnan(values), options.nan, values);
  y = where(values == kInfinity, options.posinf.value_or(greatest), y);
  return where(values == -kInfinity, options.neginf.value_or(-greatest), y);
}

}  // namespace tessera
