// Pointwise ops on complex tensors, written in real ops on their parts. So they need no kernels,
// and their gradients follow.

#include "tessera/ops/detail/complex_math.h"

#include "tessera/dtensor/detail/composition.h"
#include "tessera/ops/detail/elementwise.h"
#include "tessera/ops/ops.h"

namespace tessera {
namespace detail {
namespace {

struct ComplexParts {
  explicit ComplexParts(const DTensor& z) : re(real(z)), im(imag(z)) {}

  /// At zero the angle and the size have no slope, and PyTorch gives them a gradient of zero. The
  /// formulas must not see that point, or NaN would reach it.
  template <class Function>
  DTensor flat_at_zero(const Function& function) const {
    if (!should_record({re})) return function(re, im);
    const DTensor is_real = im == 0;
    const DTensor is_zero = logical_and(re == 0, is_real);
    const DTensor at_zero = function(re.detach(), im.detach());
    return where(is_zero, at_zero, function(where(is_zero, 1, re), im));
  }

  DTensor re;
  DTensor im;
};

DTensor magnitude_of(const DTensor& z) {
  return ComplexParts(z).flat_at_zero(
      [](const DTensor& re, const DTensor& im) { return hypot(re, im); });
}

/// A number waits on the host, where only pointwise ops and `to` can read it.
DTensor operand_as(const DTensor& x, DType dtype) {
  return x.ndim() == 0 ? to(x, dtype) : as_type(x, dtype);
}

/// `op` of each part of `z` with the real `x`.
DTensor by_parts(const MapDefinition& op, const DTensor& z, const DTensor& x) {
  const DTensor pairs = view_as_real(z);
  return view_as_complex(map(op, {pairs, x.ndim() == 0 ? x : unsqueeze(x, -1)}, pairs.dtype()));
}

DTensor complex_product(const DTensor& a, const DTensor& b) {
  const auto [p, q] = ComplexParts(a);
  const auto [r, s] = ComplexParts(b);
  const DTensor pr = p * r;
  const DTensor re = pr - q * s;
  const DTensor ps = p * s;
  return make_complex(re, ps + q * r);
}

/// The divisor is scaled to the unit circle first, so that its square cannot overflow.
DTensor complex_quotient(const DTensor& a, const DTensor& b) {
  const DTensor size = magnitude_of(b);
  return complex_product(a, conj(b) / size) / size;
}

DTensor complex_log(const DTensor& z) {
  const DTensor re = log(magnitude_of(z));
  return make_complex(re, angle(z));
}

[[noreturn]] void refuse_complex_map(const MapDefinition& definition, DType dtype) {
  fail("{}: it does not take {}; apply it to real() and imag(), or to abs()", definition.name(),
       dtype);
}

}  // namespace

DTensor complex_unary(const MapDefinition& definition, const DTensor& z) {
  const Composition steps(definition.name());
  switch (definition.kernel()) {
    case MapOp::neg:
      return view_as_complex(-view_as_real(z));
    case MapOp::abs:
      return magnitude_of(z);
    case MapOp::reciprocal:
      return 1 / z;
    case MapOp::exp: {
      const auto [re, im] = ComplexParts(z);
      return polar(exp(re), im);
    }
    case MapOp::log:
      return complex_log(z);
    case MapOp::sqrt: {
      const DTensor size = sqrt(magnitude_of(z));
      return polar(size, angle(z) / 2);
    }
    default:
      refuse_complex_map(definition, z.dtype());
  }
}

DTensor complex_binary(const MapDefinition& definition, const DTensor& a, const DTensor& b,
                       DType dtype) {
  const Composition steps(definition.name());
  broadcast_shapes(definition.name(), a.shape(), b.shape());
  const MapOp op = definition.kernel();
  if (op != MapOp::add && op != MapOp::sub && op != MapOp::mul && op != MapOp::div)
    refuse_complex_map(definition, dtype);
  if (op == MapOp::mul && !is_complex(a.dtype())) return by_parts(definition, as_type(b, dtype), a);
  const DTensor left = operand_as(a, dtype);
  if ((op == MapOp::mul || op == MapOp::div) && !is_complex(b.dtype()))
    return by_parts(definition, left, b);
  const DTensor right = operand_as(b, dtype);
  if (op == MapOp::mul) return complex_product(left, right);
  if (op == MapOp::div) return complex_quotient(left, right);
  const DTensor pairs = view_as_real(left);
  return view_as_complex(map(definition, {pairs, view_as_real(right)}, real_type(dtype)));
}

DTensor complex_where(const DTensor& condition, const DTensor& a, const DTensor& b, DType dtype) {
  const Composition steps("where");
  const DTensor first = view_as_real(operand_as(a, dtype));
  const DTensor second = view_as_real(operand_as(b, dtype));
  return view_as_complex(where(unsqueeze(condition, -1), first, second));
}

}  // namespace detail

DTensor angle(const DTensor& z) {
  const detail::Composition steps("angle");
  return detail::ComplexParts(detail::as_type(z, detail::floating_type(z.dtype())))
      .flat_at_zero([](const DTensor& re, const DTensor& im) { return atan2(im, re); });
}

}  // namespace tessera
