#include "tessera/tensor/cpu/cpu_kernels.h"
#include "tessera/tensor/cpu/row_math.h"
#include "tessera/tensor/cpu/rows.h"

// Both kernels halve long ranges, so that a sum's error grows with the logarithm of its length.

namespace tessera::detail::cpu {
namespace {

constexpr int64_t kLongestFold = 4 * kBlock;

/// The operand from some element on. One of another dtype is converted a stretch at a time.
template <class T>
struct Source {
  const std::byte* data;
  DType dtype;

  Source operator+(int64_t count) const { return {data + count * item_size(dtype), dtype}; }

  const T* read(int64_t count, T* buffer) const {
    if (dtype == dtype_of<T>() || count == 0) return reinterpret_cast<const T*>(data);
    convert(data, dtype, 1, reinterpret_cast<std::byte*>(buffer), dtype_of<T>(), 1, count);
    return buffer;
  }
};

/// Reduces each of `rows` rows of `count` elements into `out`. Short ones are converted together.
template <MapOp step, class T>
void reduce_rows(T identity, Source<T> x, int64_t rows, int64_t count, T* buffer, T* out) {
  if (count > kLongestFold) {
    const int64_t half = count / 2;
    for (int64_t r = 0; r < rows; ++r) {
      T second;
      reduce_rows<step>(identity, x + r * count, 1, half, buffer, out + r);
      reduce_rows<step>(identity, x + (r * count + half), 1, count - half, buffer, &second);
      out[r] = apply<step, T>(out[r], second, 0);
    }
    return;
  }
  const int64_t together = kLongestFold / std::max<int64_t>(count, 1);
  for (int64_t first = 0; first < rows; first += together) {
    const int64_t last = std::min(first + together, rows);
    const T* row = (x + first * count).read((last - first) * count, buffer);
    for (int64_t r = first; r < last; ++r, row += count) {
      out[r] = fold<step>(identity, count, [row](int64_t i) { return row[i]; });
    }
  }
}

/// Reduces `count` rows, `stride` apart and `width <= kBlock` wide, into `out`.
template <class T>
void reduce_columns(RowFunction<T> step, T identity, Source<T> x, int64_t count, int64_t stride,
                    int64_t width, T* buffer, T* out) {
  if (count <= 128) {
    std::fill_n(out, width, identity);
    // Narrow rows lie one behind the other, and are converted together.
    const int64_t together = stride == width ? kLongestFold / width : 1;
    for (int64_t first = 0; first < count; first += together) {
      const int64_t rows = std::min(together, count - first);
      const T* terms = (x + first * stride).read(rows * width, buffer);
      for (int64_t i = 0; i < rows; ++i) step(width, out, terms + i * width, out, out);
    }
    return;
  }
  const int64_t half = count / 2;
  alignas(64) T second[kBlock];
  reduce_columns(step, identity, x, half, stride, width, buffer, out);
  reduce_columns(step, identity, x + half * stride, count - half, stride, width, buffer, second);
  step(width, out, second, out, out);
}

template <class T>
auto row_reducer(MapOp step) {
  switch (step) {
    case MapOp::maximum:
      return &reduce_rows<MapOp::maximum, T>;
    case MapOp::minimum:
      return &reduce_rows<MapOp::minimum, T>;
    case MapOp::mul:
      return &reduce_rows<MapOp::mul, T>;
    default:
      return &reduce_rows<MapOp::add, T>;
  }
}

template <class T>
void reduce_as(MapOp step, T identity, const Tensor& x, T* out) {
  const Source<T> data{x.bytes(), x.dtype()};
  const int64_t count = x.shape()[1];
  const int64_t inner = x.shape()[2];
  if (inner == 1) {
    const auto reducer = row_reducer<T>(step);
    return parallel_for(x.shape()[0], count, [&](int64_t begin, int64_t end) {
      alignas(64) T buffer[kLongestFold];
      reducer(identity, data + begin * count, end - begin, count, buffer, out + begin);
    });
  }
  const int64_t blocks = ceil_div(inner, kBlock);
  parallel_for(x.shape()[0] * blocks, count * inner / blocks, [&](int64_t begin, int64_t end) {
    alignas(64) T buffer[kLongestFold];
    for (int64_t task = begin; task < end; ++task) {
      const int64_t o = task / blocks;
      const int64_t first = task % blocks * kBlock;
      reduce_columns(row_function<T>(step), identity, data + o * count * inner + first, count,
                     inner, std::min(kBlock, inner - first), buffer, out + o * inner + first);
    }
  });
}

}  // namespace

void CpuKernels::reduce(ReduceOp op, Scalar identity, const Tensor& x, const Tensor& out) const {
  with_compute_type(out.dtype(), [&]<class T>(T) {
    const T start = std::is_integral_v<T> ? static_cast<T>(identity.integer())
                                          : static_cast<T>(identity.real());
    reduce_as<T>(step_of(op), start, x, output<T>(out));
  });
}

}  // namespace tessera::detail::cpu
