#pragma once

// Logic on masks, and on each bit of integers.

#include "tessera/ops/arguments.h"

namespace tessera {

DTensor bitwise_and(const TensorOrScalar& a, const TensorOrScalar& b);
DTensor bitwise_or(const TensorOrScalar& a, const TensorOrScalar& b);
DTensor bitwise_xor(const TensorOrScalar& a, const TensorOrScalar& b);
DTensor bitwise_not(const DTensor& x);

// These are templates, so that a program's own operator wins.

template <class = void>
DTensor operator&(const TensorOrScalar& a, const TensorOrScalar& b) {
  return bitwise_and(a, b);
}
template <class = void>
DTensor operator|(const TensorOrScalar& a, const TensorOrScalar& b) {
  return bitwise_or(a, b);
}
template <class = void>
DTensor operator^(const TensorOrScalar& a, const TensorOrScalar& b) {
  return bitwise_xor(a, b);
}
template <class = void>
DTensor operator~(const DTensor& x) {
  return bitwise_not(x);
}
template <class = void>
DTensor& operator&=(DTensor& x, const TensorOrScalar& other) {
  return x.copy_(bitwise_and(x, other));
}
template <class = void>
DTensor& operator|=(DTensor& x, const TensorOrScalar& other) {
  return x.copy_(bitwise_or(x, other));
}
template <class = void>
DTensor& operator^=(DTensor& x, const TensorOrScalar& other) {
  return x.copy_(bitwise_xor(x, other));
}

}  // namespace tessera
