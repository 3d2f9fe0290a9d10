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

/// Both are first divided by the divisor's larger part, so that no square can overflow.
DTensor complex_quotient(const DTensor& a, const DTensor& b) {
  const auto [re, im] = ComplexParts(b);
  const DTensor re_size = abs(re.detach());
  const DTensor scale = maximum(re_size, abs(im.detach()));
  const auto scaled = [&](const DTensor& part) {
    const DTensor plain = part / scale;
    return where(isinf(part), sign(part.detach()), plain);
  };
  const DTensor p = scaled(re);
  const DTensor q = scaled(im);
  const DTensor squared = p * p;
  const DTensor inverse_size = reciprocal(squared + q * q);
  const DTensor dividend = a / scale;
  const DTensor quotient = complex_product(dividend, make_complex(p, -q) * inverse_size);
  return where(scale == 0, dividend, quotient);
}

/// A real number's exponential is real, even where it overflows.
DTensor complex_exp(const DTensor& z) {
  const auto [re, im] = ComplexParts(z);
  const DTensor size = exp(re);
  const DTensor real_part = size * cos(im);
  const DTensor is_real = im == 0;
  const DTensor overflows = logical_and(is_real, isinf(size));
  return make_complex(real_part, where(overflows, im, size * sin(im)));
}

/// The root's larger part comes from a sum without cancellation, and the other from the two parts'
/// product, which is half of imag(z).
DTensor complex_sqrt(const DTensor& z) {
  const auto [re, im] = ComplexParts(z);
  const DTensor is_left = re < 0;
  const DTensor half_size = magnitude_of(z) / 2;
  const DTensor larger = sqrt(half_size + where(is_left, -re, re) / 2);
  const DTensor smaller = im / (2 * where(larger == 0, 1, larger));
  const DTensor side = where(angle(z.detach()) < 0, -1, 1);
  const DTensor real_part = where(is_left, side * smaller, larger);
  return make_complex(real_part, where(is_left, side * larger, smaller));
}

DTensor complex_log(const DTensor& z) {
  const DTensor re = log(magnitude_of(z));
  return make_complex(re, angle(z));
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
    case MapOp::exp:
      return complex_exp(z);
    case MapOp::log:
      return complex_log(z);
    case MapOp::sqrt:
      return complex_sqrt(z);
    default:
      // The engine refuses it by name, as it does every op that takes no complex numbers.
      return map(definition, {z}, z.dtype());
  }
}

DTensor complex_binary(const MapDefinition& definition, const DTensor& a, const DTensor& b,
                       DType dtype) {
  const Composition steps(definition.name());
  broadcast_shapes(definition.name(), a.shape(), b.shape());
  const MapOp op = definition.kernel();
  if (op != MapOp::add && op != MapOp::sub && op != MapOp::mul && op != MapOp::div)
    return map(definition, {a, b}, dtype);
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
  // Adding zero makes a real -0 positive.
  return detail::ComplexParts(is_complex(z.dtype()) ? z : z + 0.0)
      .flat_at_zero([](const DTensor& re, const DTensor& im) { return atan2(im, re); });
}

}  // namespace tessera
