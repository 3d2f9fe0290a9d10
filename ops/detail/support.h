#pragma once

// What every family of ops needs.

#include "tessera/base/detail/format.h"
#include "tessera/dtensor/detail/tensor_state.h"
#include "tessera/dtensor/grad_mode.h"
#include "tessera/dtensor/op.h"
#include "tessera/ops/arguments.h"
#include "tessera/tensor/detail/local_ops.h"

namespace tessera::detail {

/// Runs a composition whose gradient is written by hand.
template <class Body>
auto unrecorded(const Body& body) {
  const NoGrad scope;
  return body();
}

/// The type in which a function such as exp gives its result.
constexpr DType floating_type(DType dtype) { return is_floating(dtype) ? dtype : DType::float32; }

/// The attribute that stands for `value`, and back.
template <class Enum>
constexpr int64_t attribute(Enum value) {
  return static_cast<int64_t>(value);
}
template <class Enum>
Enum attribute_as(const Signature& call, int position) {
  return static_cast<Enum>(call.attributes[position]);
}

void require_floating(std::string_view op, const DTensor& x);
void require_indices(std::string_view op, const DTensor& index);

/// The dims in ascending order. As in PyTorch, a tensor without dims accepts 0 and -1, and has
/// none.
Dims resolve(std::string_view op, const DimList& dims, int ndim);

/// A layout of one dim that is cut like `dim` of `x`.
Layout layout_of_dim(const DTensor& x, int dim);
/// An operand that only carries that layout; rules pin it.
DTensor like_dim(const DTensor& x, int dim);

/// `x` with nothing pending, for ops that look at its shard themselves.
DTensor with_nothing_pending(const DTensor& x);

/// `x` itself if it has the dtype, so that it remembers what an op reduces; else a conversion.
DTensor as_type(const DTensor& x, DType dtype);

/// `shape` with another extent in `dim`.
Shape with_extent(Shape shape, int dim, int64_t extent);
/// A one-dim `x` as a tensor of `ndim` dims that runs along `dim`.
DTensor along(const DTensor& x, int dim, int ndim);

}  // namespace tessera::detail
