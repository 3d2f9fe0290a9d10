#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "tessera/base/rank_context.h"
#include "tessera/base/reduce_op.h"
#include "tessera/tensor/detail/scalar_math.h"
#include "tessera/tensor/tensor.h"

namespace tessera::detail {

class Region;
class FusedKernels;

/// What to draw: uniform in [a, b), normal with mean a and deviation b, integers in
/// [a, b), or true with probability a.
struct Distribution {
  enum class Kind : uint8_t { uniform, normal, integers, bernoulli };

  Kind kind;
  Scalar a;
  Scalar b;
};

/// Where a value goes among equal ones of a sorted row, and in which order that row is.
struct SearchOrder {
  bool after_equal = false;
  bool descending = false;
};

/// Bag b is the rows of `table` at the `positions` from `starts[b]` up to `ends[b]`. Position -1 is
/// skipped, and so are any past the ends of `positions`. All tensors are contiguous.
struct Bags {
  enum class Mode : uint8_t {
    sum,
    max,
    /// For each column, where in the bag the first row stands that has the value in `maxima`.
    place_of_max,
  };

  Mode mode;
  /// [rows, width] of a floating dtype.
  Tensor table;
  Tensor positions;
  Tensor starts;
  Tensor ends;
  /// A factor for each position, if defined. Like `maxima`, it is of the table's compute type.
  Tensor weights = {};
  Tensor maxima = {};
};

/// The arguments of one `gemm` with a batch of one. `out` may be a part of a larger result.
struct MatrixProduct {
  Tensor a;
  Tensor b;
  Tensor out;
};

/// The primitives that a device supplies. Callers have checked the arguments and allocated the
/// results (`out`), which are contiguous unless it says otherwise, and seen by nobody else.
class Kernels {
 public:
  virtual ~Kernels() = default;

  /// Broadcasts and converts. `out` may be strided.
  virtual void copy(const Tensor& from, const Tensor& out) const = 0;
  virtual void fill(Scalar value, const Tensor& out) const = 0;
  /// Copies the elements [first, first + count) of a region to dense memory.
  virtual void pack(const Region& from, int64_t first, int64_t count, std::byte* out) const = 0;
  virtual void unpack(const std::byte* from, const Region& out, int64_t first,
                      int64_t count) const = 0;

  /// Broadcasts up to three inputs of any dtypes and works in `compute`. `out` may be an input. An
  /// input without dims may lie on the host.
  virtual void map(MapOp op, DType compute, std::span<const Tensor* const> inputs,
                   const Tensor& out) const = 0;
  /// Reduces dense arrays of `count` elements into one, in their order and rounding once. `out` may
  /// be one of the terms.
  virtual void combine(ReduceOp op, DType dtype, std::span<const std::byte* const> terms,
                       int64_t count, std::byte* out) const = 0;
  /// A contiguous [outer, n, inner] of any dtype to [outer, inner] of a compute type.
  virtual void reduce(ReduceOp op, Scalar identity, const Tensor& x, const Tensor& out) const = 0;

  /// Running totals along the middle of a contiguous [outer, n, inner] of a compute type, by a step
  /// of scan_math.h.
  virtual void scan(MapOp step, const Tensor& x, const Tensor& out) const = 0;
  /// For a contiguous [rows, n] of a compute type, the positions of the first k in sorted order, as
  /// [rows, k]. Ties keep their order, and NaN is the greatest.
  virtual void sort(const Tensor& x, bool descending, const Tensor& out) const = 0;

  /// For contiguous [rows, n] and [rows, k] of a compute type, the place of each of `values` in its
  /// row of `sorted`, which is in the order of `sort`.
  virtual void search(const Tensor& sorted, const Tensor& values, SearchOrder order,
                      const Tensor& out) const = 0;

  /// For int64 indices, their positions in `held`, or -1. Refuses any outside [0, extent).
  virtual void locate(std::string_view op, const Tensor& indices, const Runs& held, int64_t extent,
                      const Tensor& out) const = 0;
  /// out[o, j, i] = x[o, positions[o, j, i], i], or zero for position -1. `positions` is strided.
  virtual void gather(const Tensor& x, const Tensor& positions, const Tensor& out) const = 0;
  /// out[o, positions[o, j, i], i] = source[o, j, i] in the order of j. With `op` the
  /// two are combined, and `out` is of a compute type. It skips position -1.
  virtual void scatter(const Tensor& source, const Tensor& positions, std::optional<ReduceOp> op,
                       const Tensor& out) const = 0;
  /// Gives [bags, width] in the table's compute type, or places as int64. Without a row, that is
  /// the identity of the sum, of the maximum, or of the minimum of places.
  virtual void reduce_bags(const Bags& bags, const Tensor& out) const = 0;

  /// out = a * b, or out += a * b if `adds`, for strided [batch, m, k] and [batch, k, n]. No extent
  /// is zero. All three have one compute type or one half type, or else `out` and one operand are
  /// float32 and the other is of a half type. Halves are summed in float32 and rounded once.
  virtual void gemm(const Tensor& a, const Tensor& b, bool adds, const Tensor& out) const = 0;
  /// One or more floating products of any sizes, which have the same dtypes and disjoint results.
  virtual void grouped_gemm(std::span<const MatrixProduct> products, bool adds) const {
    for (const auto& [a, b, out] : products) gemm(a, b, adds, out);
  }

  /// The Fourier transform along the middle of a contiguous complex [outer, n, inner], times
  /// `scale`. Neither direction divides by n. `out` may be `x`.
  virtual void fft(const Tensor& x, bool inverse, double scale, const Tensor& out) const = 0;

  /// The elements `held` of a draw of `global_shape`.
  virtual void random(const Distribution& distribution, GeneratorState state,
                      const Shape& global_shape, const Selection& held,
                      const Tensor& out) const = 0;

  /// The type in which attention, norms and the source of a scatter take `dtype`. A device that
  /// reads half types as they are keeps them; it still accumulates in float32.
  virtual DType operand_type(DType dtype) const { return compute_type(dtype); }

  virtual const FusedKernels& fused() const = 0;
};

const Kernels& cpu_kernels();
const Kernels& cuda_kernels();
/// Null except in a dry run, where they count what they are asked to do.
const Kernels* meta_kernels();

inline const Kernels* kernels_of(Device device) {
  if (device == Device::cpu) return &cpu_kernels();
  return device == Device::cuda ? &cuda_kernels() : meta_kernels();
}

/// The kernels that fill `out`, or null if there is nothing to do: on `meta`, or with no elements.
inline const Kernels* kernels(const Tensor& out) {
  return out.numel() == 0 ? nullptr : kernels_of(out.device());
}

/// Where a kernel writes. Unlike `mutable_bytes`, it neither unshares nor makes contiguous.
inline std::byte* output_bytes(const Tensor& out) { return const_cast<std::byte*>(out.bytes()); }

template <class T>
T* output(const Tensor& out) {
  return reinterpret_cast<T*>(output_bytes(out));
}

template <class T>
const T* input(const Tensor& x) {
  return reinterpret_cast<const T*>(x.bytes());
}

}  // namespace tessera::detail
