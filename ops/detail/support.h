#pragma once

// What every family of ops needs.

#include "tessera/base/detail/format.h"
#include "tessera/dtensor/detail/built_in.h"
#include "tessera/dtensor/detail/layout_ops.h"
#include "tessera/dtensor/detail/tensor_state.h"
#include "tessera/dtensor/grad_mode.h"
#include "tessera/dtensor/op.h"
#include "tessera/ops/arguments.h"
#include "tessera/tensor/detail/local_ops.h"

namespace tessera::detail {

/// The type in which a function such as exp gives its result.
constexpr DType floating_type(DType dtype) { return is_inexact(dtype) ? dtype : DType::float32; }

/// An attribute as the enum or the narrower integer that it stands for.
template <class Enum>
Enum attribute_as(const Signature& call, int position) {
  return static_cast<Enum>(call.attributes[position]);
}

/// A factor for each dim of `shape`: whole for those in `dims`, and else free.
Rule::Term with_whole_dims(Rule& rule, const Shape& shape, const Dims& dims);

void require_floating(std::string_view op, const DTensor& x);
void require_indices(std::string_view op, const DTensor& index);
/// Floating `weights` of the dtype of `x`, or of a half type for a float32 `x`.
void require_weights_for(std::string_view op, const DTensor& x, const DTensor& weights);
void require_mask(std::string_view op, const DTensor& mask);

/// The dims in ascending order. As in PyTorch, a tensor without dims accepts 0 and -1, and has
/// none.
Dims resolve(std::string_view op, const DimList& dims, int ndim);

/// Throws `message` on the ranks that hold a true element of `faults`.
void refuse_any(const DTensor& faults, std::string_view message);

/// Throws on the ranks that hold an index outside [0, extent).
void check_range(std::string_view op, const DTensor& indices, int64_t extent);

/// Refuses a number that an integer `dtype` cannot hold once its fraction is dropped. As in
/// PyTorch, a small negative integer wraps around in uint8.
void require_fits(std::string_view op, Scalar value, DType dtype);

/// `x` with nothing pending, and cut as it is.
DTensor with_nothing_pending(const DTensor& x);

/// `x` itself if it has the dtype, so that it remembers what an op reduces; else a conversion.
DTensor as_type(const DTensor& x, DType dtype);

/// `x` on a mesh that has the dims of its own, along whose others it is replicated.
DTensor lifted(const DTensor& x, const DeviceMesh& common);

/// For a composition that works on shards: the shard of `x` in `layout`, unless strict mode forbids
/// the move; and a result that was made from `x`.
Tensor operand_shard(std::string_view op, const DTensor& x, const Layout& layout);
DTensor result_from(const DTensor& x, Tensor shard, const Layout& layout);

/// For a backward kernel that can add in place: takes the shard of `total`, which may be null or
/// undefined, if it lies like that result of `call`. Otherwise it gives an undefined tensor.
Tensor take_total(const Call& call, int result, DTensor* total);

/// `layout` with nothing pending and with `cut` in `dim`. Other dims give up the mesh dims `taken`.
Layout with_dim(const Layout& layout, int dim, const DimLayout& cut, MeshDimSet taken);

/// `shape` with another extent in `dim`.
Shape with_extent(Shape shape, int dim, int64_t extent);
/// A one-dim `x` as a tensor of `ndim` dims that runs along `dim`.
DTensor along(const DTensor& x, int dim, int ndim);

}  // namespace tessera::detail
