#include "tessera/tensor/cpu/cpu_kernels.h"
#include "tessera/tensor/cpu/row_math.h"
#include "tessera/tensor/cpu/rows.h"

// Both kernels halve long ranges, so that a sum's error grows with the logarithm of its length.

namespace tessera::detail::cpu {
namespace {

template <MapOp step, class T>
T reduce_row(T identity, const T* x, int64_t count) {
  if (count <= 4 * kBlock) return fold<step>(identity, count, [x](int64_t i) { return x[i]; });
  const int64_t half = count / 2;
  return apply<step, T>(reduce_row<step>(identity, x, half),
                        reduce_row<step>(identity, x + half, count - half), 0);
}

/// Reduces `count` rows, `stride` apart and `width <= kBlock` wide, into `out`.
template <class T>
void reduce_columns(RowFunction<T> step, T identity, const T* x, int64_t count, int64_t stride,
                    int64_t width, T* out) {
  if (count <= 128) {
    std::fill_n(out, width, identity);
    for (int64_t i = 0; i < count; ++i) step(width, out, x + i * stride, out, out);
    return;
  }
  const int64_t half = count / 2;
  alignas(64) T second[kBlock];
  reduce_columns(step, identity, x, half, stride, width, out);
  reduce_columns(step, identity, x + half * stride, count - half, stride, width, second);
  step(width, out, second, out, out);
}

template <class T>
auto row_reducer(MapOp step) {
  switch (step) {
    case MapOp::maximum:
      return &reduce_row<MapOp::maximum, T>;
    case MapOp::minimum:
      return &reduce_row<MapOp::minimum, T>;
    case MapOp::mul:
      return &reduce_row<MapOp::mul, T>;
    default:
      return &reduce_row<MapOp::add, T>;
  }
}

template <class T>
void reduce_as(MapOp step, T identity, const Tensor& x, T* out) {
  const T* data = input<T>(x);
  const int64_t count = x.shape()[1];
  const int64_t inner = x.shape()[2];
  if (inner == 1) {
    const auto reducer = row_reducer<T>(step);
    return parallel_for(x.shape()[0], count, [&](int64_t begin, int64_t end) {
      for (int64_t o = begin; o < end; ++o) out[o] = reducer(identity, data + o * count, count);
    });
  }
  const int64_t blocks = ceil_div(inner, kBlock);
  parallel_for(x.shape()[0] * blocks, count * inner / blocks, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t o = task / blocks;
      const int64_t first = task % blocks * kBlock;
      reduce_columns(row_function<T>(step), identity, data + o * count * inner + first, count,
                     inner, std::min(kBlock, inner - first), out + o * inner + first);
    }
  });
}

}  // namespace

void CpuKernels::reduce(ReduceOp op, Scalar identity, const Tensor& x, const Tensor& out) const {
  with_compute_type(x.dtype(), [&]<class T>(T) {
    const T start = std::is_integral_v<T> ? static_cast<T>(identity.integer())
                                          : static_cast<T>(identity.real());
    reduce_as<T>(step_of(op), start, x, output<T>(out));
  });
}

}  // namespace tessera::detail::cpu
