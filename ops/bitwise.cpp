#include "tessera/ops/bitwise.h"

#include "tessera/dtensor/detail/composition.h"
#include "tessera/ops/comparison.h"
#include "tessera/ops/detail/elementwise.h"

namespace tessera {
namespace {

using namespace detail;

const MapDefinition kBitwiseAnd("bitwise_and", MapOp::bitwise_and, elementwise_rule);
const MapDefinition kBitwiseOr("bitwise_or", MapOp::bitwise_or, elementwise_rule);
const MapDefinition kBitwiseXor("bitwise_xor", MapOp::bitwise_xor, elementwise_rule);

void require_bits(std::string_view op, DType dtype) {
  if (is_inexact(dtype)) {
    fail(
        "{}: it needs bool or integers, not {}; convert with to(), or put comparisons in "
        "parentheses, as in (a > 0) & (b > 0)",
        op, dtype);
  }
}

DTensor bitwise(const MapDefinition& definition, const TensorOrScalar& a, const TensorOrScalar& b) {
  const Pair in(definition.name(), a, b);
  require_bits(definition.name(), in.dtype);
  return map(definition, {in.a, in.b}, in.dtype);
}

}  // namespace

DTensor bitwise_and(const TensorOrScalar& a, const TensorOrScalar& b) {
  return bitwise(kBitwiseAnd, a, b);
}

DTensor bitwise_or(const TensorOrScalar& a, const TensorOrScalar& b) {
  return bitwise(kBitwiseOr, a, b);
}

DTensor bitwise_xor(const TensorOrScalar& a, const TensorOrScalar& b) {
  return bitwise(kBitwiseXor, a, b);
}

DTensor bitwise_not(const DTensor& x) {
  const Composition steps("bitwise_not");
  require_bits("bitwise_not", x.dtype());
  return x.dtype() == DType::boolean ? logical_not(x) : bitwise_xor(x, -1);
}

}  // namespace tessera
