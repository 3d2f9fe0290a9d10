#pragma once

// Ops on one device's tensors: they bring the operands into the form that a primitive takes and
// allocate the result. Callers have checked shapes and dtypes.

#include <initializer_list>
#include <string_view>

#include "tessera/tensor/detail/kernels.h"

namespace tessera::detail::local {

/// The value that `op` leaves any value of `dtype` unchanged with. For avg, that of a sum.
Scalar identity(ReduceOp op, DType dtype);

/// Broadcasts the inputs, works in the compute type of `dtype` and gives `dtype`.
Tensor map(MapOp op, DType dtype, std::initializer_list<const Tensor*> inputs);

/// The same for a tensor and a number, in the tensor's dtype.
Tensor map(MapOp op, const Tensor& x, Scalar number);

/// Reduces `dims`, which stay with extent 1, and gives `dtype`. For bool, all but zero is true.
Tensor reduce(ReduceOp op, const Tensor& x, const Dims& dims, DType dtype);

/// Running totals along `dim`, as `dtype`.
Tensor scan(const Tensor& x, int dim, DType dtype, MapOp step = MapOp::add);
/// The positions of the first `count` along `dim` in a stable sort.
Tensor sort(const Tensor& x, int dim, int64_t count, bool descending);

/// The place of each of `values` in its row of `sorted`. Both run along their last dim, and have
/// the same dtype and number of rows.
Tensor search(const Tensor& sorted, const Tensor& values, SearchOrder order = {});

/// For global `indices` into a dim of `extent`, their positions among those `held`, or -1.
Tensor locate(std::string_view op, const Tensor& indices, const Runs& held, int64_t extent);
/// Picks along `dim`, with zeros for position -1. `positions` broadcasts to the result.
Tensor gather(const Tensor& x, int dim, const Tensor& positions);
/// Writes `source` into `target` along `dim`, or combines the two by `op`. `positions` broadcasts
/// to `source`.
void scatter(Tensor& target, int dim, const Tensor& positions, const Tensor& source,
             std::optional<ReduceOp> op = {});
/// The positions of the true elements of a row. `counted` is its running sum, which ends in
/// `count`.
Tensor true_positions(const Tensor& counted, int64_t count);

/// Throws `message` if any of `faults` is true. A GPU does so at the rank's next wait for it.
void refuse_any(const Tensor& faults, std::string_view message);

/// [batch, m, k] times [batch, k, n], of one dtype or of float32 and a half type.
Tensor batched_matmul(const Tensor& a, const Tensor& b);
/// Adds that product to `total`, which has its shape and floating dtype.
void add_batched_matmul(Tensor& total, const Tensor& a, const Tensor& b);

/// Both write through a strided `view` of a tensor that nobody else can see.
void copy_into(const Tensor& view, const Tensor& source);
void add_into(const Tensor& view, const Tensor& term);

/// The Fourier transform of a complex `x` along `dim`, times `scale`. It works in place if nobody
/// else has `x`.
Tensor fft(Tensor x, int dim, bool inverse, double scale);

/// The members of `indices`, as int64.
Tensor index_tensor(const Runs& indices, Device device);
/// 0, 1, ..., count - 1
inline Tensor iota(int64_t count, Device device) {
  return index_tensor(Runs::range(0, count), device);
}

}  // namespace tessera::detail::local
