#include "tessera/ops/comparison.h"

#include <limits>

#include "tessera/dtensor/detail/composition.h"
#include "tessera/ops/binary.h"
#include "tessera/ops/complex_numbers.h"
#include "tessera/ops/detail/complex_math.h"
#include "tessera/ops/detail/elementwise.h"
#include "tessera/ops/factories.h"
#include "tessera/ops/reductions.h"
#include "tessera/ops/shapes.h"
#include "tessera/ops/unary.h"

namespace tessera {
namespace {

using namespace detail;

const MapDefinition kEq("eq", MapOp::eq, elementwise_rule);
const MapDefinition kNe("ne", MapOp::ne, elementwise_rule);
const MapDefinition kLt("lt", MapOp::lt, elementwise_rule);
const MapDefinition kLe("le", MapOp::le, elementwise_rule);
const MapDefinition kGt("gt", MapOp::gt, elementwise_rule);
const MapDefinition kGe("ge", MapOp::ge, elementwise_rule);
const MapDefinition kAnd("logical_and", MapOp::logical_and, elementwise_rule);
const MapDefinition kOr("logical_or", MapOp::logical_or, elementwise_rule);
const MapDefinition kXor("logical_xor", MapOp::logical_xor, elementwise_rule);
const MapDefinition kNot("logical_not", MapOp::logical_not, elementwise_rule);
const MapDefinition kIsNan("isnan", MapOp::isnan, elementwise_rule);

Rule where_rule(const Signature& call) {
  if (call.dtypes[0] != DType::boolean) {
    fail("where: the condition must be bool, not {}; compare it with 0", call.dtypes[0]);
  }
  return elementwise_rule(call).rearranges({1, 2});
}

const MapDefinition kWhere("where", MapOp::where, where_rule,
                           {kFlat,
                            {"a", [](At p) { return where(p.a, p.g, 0); }},
                            {"a", [](At p) { return where(p.a, 0, p.g); }}});

DTensor compare(const MapDefinition& definition, const TensorOrScalar& a, const TensorOrScalar& b) {
  const Pair in(definition.name(), a, b);
  // Kernels compare half types in float32, where a bfloat16 0.1 would not equal the number 0.1.
  if (is_half(in.dtype)) {
    const NoGrad scope;
    const DTensor left = as_type(in.a, in.dtype);
    const DTensor right = as_type(in.b, in.dtype);
    return definition({left, right}, {in.dtype, DType::boolean});
  }
  return definition({in.a, in.b}, {in.dtype, DType::boolean});
}

/// Column minus row, for each element of the last two dims.
DTensor diagonals(std::string_view op, const DTensor& x) {
  if (x.ndim() < 2) fail("{}: it needs at least two dims, but the shape is {}", op, x.shape());
  return arange_like(x, -1) - unsqueeze(arange_like(x, -2), 1);
}

}  // namespace

DTensor eq(const TensorOrScalar& a, const TensorOrScalar& b) { return compare(kEq, a, b); }
DTensor ne(const TensorOrScalar& a, const TensorOrScalar& b) { return compare(kNe, a, b); }
DTensor lt(const TensorOrScalar& a, const TensorOrScalar& b) { return compare(kLt, a, b); }
DTensor le(const TensorOrScalar& a, const TensorOrScalar& b) { return compare(kLe, a, b); }
DTensor gt(const TensorOrScalar& a, const TensorOrScalar& b) { return compare(kGt, a, b); }
DTensor ge(const TensorOrScalar& a, const TensorOrScalar& b) { return compare(kGe, a, b); }
DTensor logical_and(const TensorOrScalar& a, const TensorOrScalar& b) {
  return compare(kAnd, a, b);
}
DTensor logical_or(const TensorOrScalar& a, const TensorOrScalar& b) { return compare(kOr, a, b); }
DTensor logical_xor(const TensorOrScalar& a, const TensorOrScalar& b) {
  return compare(kXor, a, b);
}
DTensor logical_not(const DTensor& x) { return kNot({x}, {x.dtype(), DType::boolean}); }
DTensor isnan(const DTensor& x) {
  if (is_complex(x.dtype())) return any(isnan(view_as_real(x)), -1);
  return kIsNan({x}, {x.dtype(), DType::boolean});
}

DTensor isinf(const DTensor& x) {
  if (is_complex(x.dtype())) return any(isinf(view_as_real(x)), -1);
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  return logical_or(x == kInfinity, x == -kInfinity);
}

DTensor isfinite(const DTensor& x) {
  if (is_complex(x.dtype())) return all(isfinite(view_as_real(x)), -1);
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  return logical_and(x > -kInfinity, x < kInfinity);
}

DTensor where(const DTensor& condition, const TensorOrScalar& a, const TensorOrScalar& b) {
  const Pair in("where", a, b, &condition);
  if (is_complex(in.dtype)) return complex_where(condition, in.a, in.b, in.dtype);
  return map(kWhere, {condition, in.a, in.b}, in.dtype);
}

DTensor masked_fill(const DTensor& x, const DTensor& mask, Scalar value) {
  const Composition steps("masked_fill");
  if (mask.dtype() != DType::boolean) {
    fail("masked_fill: the mask must be bool, not {}; compare it with 0", mask.dtype());
  }
  broadcast_shapes("masked_fill", x.shape(), mask.shape());
  require_fits("masked_fill", value, x.dtype());
  return where(mask, full({}, value, x.mesh(), {}, {.dtype = x.dtype()}), x);
}

DTensor tril(const DTensor& x, int64_t diagonal) {
  return masked_fill(x, diagonals("tril", x) > diagonal, 0);
}

DTensor triu(const DTensor& x, int64_t diagonal) {
  return masked_fill(x, diagonals("triu", x) < diagonal, 0);
}

bool allclose(const DTensor& a, const DTensor& b, const CloseOptions& options) {
  const Composition steps("allclose");
  broadcast_shapes("allclose", a.shape(), b.shape());
  const NoGrad scope;
  const DType wide = promote_types(promote_types(a.dtype(), b.dtype()), DType::float64);
  const DTensor wanted = as_type(b, wide);
  const DTensor found = as_type(a, wide);
  const DTensor gap = abs(found - wanted);
  const DTensor is_equal =
      is_complex(wide) ? all(view_as_real(found) == view_as_real(wanted), -1) : a == b;
  DTensor close = logical_or(
      is_equal, logical_and(isfinite(gap), gap <= options.atol + options.rtol * abs(wanted)));
  if (options.equal_nan) close = logical_or(close, logical_and(isnan(a), isnan(b)));
  return all(close).item<bool>();
}

}  // namespace tessera
