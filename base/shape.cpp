#include "tessera/base/shape.h"

#include "tessera/base/detail/format.h"

namespace tessera::detail {

void check_shape(std::string_view op, const Shape& shape) {
  constexpr int64_t kMostElements = int64_t{1} << 59;
  int64_t count = 1;
  for (const int64_t extent : shape) {
    if (extent < 0) fail("{}: the shape {} has a negative extent", op, shape);
    if (__builtin_mul_overflow(count, std::max<int64_t>(extent, 1), &count) ||
        count > kMostElements) {
      fail("{}: the shape {} has more than 2^59 elements", op, shape);
    }
  }
}

int64_t check_index(std::string_view op, std::string_view what, int64_t index, int64_t count) {
  if (index < 0 || index >= count) {
    fail("{}: there is no {} {} among {}; they are numbered from 0", op, what, index, count);
  }
  return index;
}

int wrap_dim(std::string_view op, int dim, int ndim) {
  if (dim < -ndim || dim >= ndim) {
    if (ndim == 0) fail("{}: there is no dim {} in a tensor without dims", op, dim);
    fail("{}: dim {} is out of range; use {} to {}", op, dim, -ndim, ndim - 1);
  }
  return dim < 0 ? dim + ndim : dim;
}

Dims wrap_dims(std::string_view op, const Dims& dims, int ndim) {
  Dims wrapped;
  for (const int given : dims) {
    const int dim = wrap_dim(op, given, ndim);
    if (wrapped.contains(dim)) fail("{}: dim {} stands twice in {}", op, dim, dims);
    wrapped.push_back(dim);
  }
  return wrapped;
}

Dims all_dims(int ndim) {
  Dims dims;
  for (int dim = 0; dim < ndim; ++dim) dims.push_back(dim);
  return dims;
}

Shape broadcast_shapes(std::string_view op, const Shape& a, const Shape& b) {
  Shape result = a.size() >= b.size() ? a : b;
  const Shape& shorter = a.size() >= b.size() ? b : a;
  for (int i = 0; i < shorter.size(); ++i) {
    int64_t& extent = result[result.size() - shorter.size() + i];
    if (extent == 1) {
      extent = shorter[i];
    } else if (shorter[i] != 1 && shorter[i] != extent) {
      fail(
          "{}: the shapes {} and {} do not broadcast; counted from the end, extents must be equal "
          "or 1",
          op, a, b);
    }
  }
  return result;
}

Shape infer_shape(std::string_view op, const Shape& source, Shape wanted) {
  const int open = wanted.find(-1);
  Shape known = wanted;
  if (open >= 0) known[open] = 1;
  if (known.contains(-1)) fail("{}: only one extent of {} can be -1", op, wanted);
  check_shape(op, known);
  const int64_t count = numel(source);
  if (open >= 0 ? numel(known) == 0 || count % numel(known) != 0 : numel(known) != count) {
    fail("{}: the shape {} has {} elements, which do not fit the shape {}", op, source, count,
         wanted);
  }
  if (open >= 0) wanted[open] = count / numel(known);
  return wanted;
}

int64_t ravel(const Coordinate& at, const Shape& shape) {
  int64_t index = 0;
  for (int dim = 0; dim < shape.size(); ++dim) index = index * shape[dim] + at[dim];
  return index;
}

Coordinate unravel(int64_t index, const Shape& shape) {
  Coordinate at = shape;
  for (int dim = shape.size() - 1; dim >= 0; --dim) {
    at[dim] = index % shape[dim];
    index /= shape[dim];
  }
  return at;
}

bool advance(Coordinate& at, const Shape& shape) {
  for (int dim = shape.size() - 1; dim >= 0; --dim) {
    if (++at[dim] < shape[dim]) return true;
    at[dim] = 0;
  }
  return false;
}

Shape pick(const Shape& values, const Dims& dims) {
  Shape picked;
  for (const int dim : dims) picked.push_back(values[dim]);
  return picked;
}

}  // namespace tessera::detail
