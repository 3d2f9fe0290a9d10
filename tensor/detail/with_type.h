#pragma once

#include "tessera/base/dtype.h"
#include "tessera/base/error.h"

namespace tessera::detail {

/// Ops take complex numbers apart first. This stops one that has not from misreading them.
inline void require_real(DType dtype) {
  if (is_complex(dtype))
    throw Error("this op does not take complex numbers; apply it to real() and imag()");
}

struct Bytes16 {
  uint64_t low;
  uint64_t high;
};

/// Calls `body(T{})` with the C++ type of float32 or float64.
template <class Body>
void with_float_type(DType dtype, Body body) {
  require_real(dtype);
  dtype == DType::float64 ? body(double{}) : body(float{});
}

/// The same for any compute type.
template <class Body>
void with_compute_type(DType dtype, Body body) {
  dtype == DType::int64 ? body(int64_t{}) : with_float_type(dtype, body);
}

/// Calls `body(T{})` with a plain type of `bytes` bytes, for kernels that only move data.
template <class Body>
void with_item_type(int64_t bytes, Body body) {
  switch (bytes) {
    case 1:
      return body(uint8_t{});
    case 2:
      return body(uint16_t{});
    case 4:
      return body(uint32_t{});
    case 16:
      return body(Bytes16{});
    default:
      return body(uint64_t{});
  }
}

}  // namespace tessera::detail
