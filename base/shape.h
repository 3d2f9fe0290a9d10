#pragma once

#include <algorithm>
#include <cstdint>
#include <string_view>
#include <utility>

#include "tessera/base/small_vector.h"

namespace tessera {

/// The extent of each dim.
using Shape = SmallVector<int64_t>;
/// A list of dims. In arguments, a negative one counts from the end.
using Dims = SmallVector<int>;
/// One index for each dim of a mesh or tensor.
using Coordinate = SmallVector<int64_t>;

/// The number of elements.
inline int64_t numel(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t extent : shape) count *= extent;
  return count;
}

namespace detail {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t count, int64_t unit) { return ceil_div(count, unit) * unit; }

/// Refuses negative extents, and more than 2^59 elements, so that byte counts cannot overflow.
void check_shape(std::string_view op, const Shape& shape);
/// `index`, unless it names none of `count` things of the kind `what`.
int64_t check_index(std::string_view op, std::string_view what, int64_t index, int64_t count);

/// `dim` in [0, ndim), or an error in the name of `op`.
int wrap_dim(std::string_view op, int dim, int ndim);
/// The same for a list, in which no dim may stand twice.
Dims wrap_dims(std::string_view op, const Dims& dims, int ndim);
/// 0, 1, ..., ndim - 1.
Dims all_dims(int ndim);
/// The shape that NumPy's broadcasting gives.
Shape broadcast_shapes(std::string_view op, const Shape& a, const Shape& b);
/// `wanted` with its -1, if any, replaced so that it has as many elements as `source`.
Shape infer_shape(std::string_view op, const Shape& source, Shape wanted);

inline Shape row_major_strides(const Shape& shape) {
  Shape strides = shape;
  int64_t stride = 1;
  for (int64_t* entry = strides.end(); entry != strides.begin();) {
    --entry;
    stride *= std::max<int64_t>(std::exchange(*entry, stride), 1);
  }
  return strides;
}

int64_t ravel(const Coordinate& at, const Shape& shape);
Coordinate unravel(int64_t index, const Shape& shape);
/// Steps `at` on in row-major order. False once it has wrapped around to the start.
bool advance(Coordinate& at, const Shape& shape);
/// The entries of `values` at `dims`.
Shape pick(const Shape& values, const Dims& dims);

}  // namespace detail
}  // namespace tessera
