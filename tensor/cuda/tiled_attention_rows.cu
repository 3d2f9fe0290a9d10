#include "tessera/tensor/cuda/teams.cuh"
#include "tessera/tensor/cuda/tile_rows.cuh"

namespace tessera::detail::cuda {
namespace {

template <class T>
struct RunningRows {
  explicit RunningRows(const RunningSoftmax& running)
      : out(on_gpu<T>(running.out)),
        highest(on_gpu<T>(running.highest)),
        total(on_gpu<T>(running.total)),
        count(running.total.numel()),
        depth(running.out.shape()[2]) {}

  __device__ void scale(int64_t row, T factor) const {
    if (factor != 1) for_each_column(depth, [&](int64_t i) { out[row * depth + i] *= factor; });
  }

  T* out;
  T* highest;
  T* total;
  int64_t count;
  int64_t depth;
};

template <class T>
struct WeighArguments {
  TileRows rows;
  const T* scores;
  Elements weights;
  RunningRows<T> running;
};

template <class T>
__global__ void __launch_bounds__(kLargestTeam, 1)
    weigh_kernel(const __grid_constant__ WeighArguments<T> a) {
  for_each_row(a.rows.count, [&](int64_t r) {
    QueryRow row(a.rows, r);
    const int64_t first = r * a.rows.leading;
    const T before = a.running.highest[row.number()];
    const T top = row_maximum(a.rows.width, before, [&](int64_t i) {
      return row.sees(i) ? a.scores[first + i] : -kInfinity<T>;
    });
    const T shift = top == -kInfinity<T> ? T(0) : top;
    const T sum = row_sum<T>(a.rows.width, [&](int64_t i) {
      const T weight = row.sees(i) ? std::exp(a.scores[first + i] - shift) : T(0);
      a.weights.store(first + i, weight == 0 ? weight : weight * row.template dropout_factor<T>(i));
      return weight;
    });
    const T shrink = std::exp(before - shift);
    a.running.scale(row.number(), shrink);
    if (threadIdx.x != 0) return;
    a.running.highest[row.number()] = top;
    a.running.total[row.number()] = a.running.total[row.number()] * shrink + sum;
  });
}

template <class T>
__global__ void finish_kernel(const __grid_constant__ RunningRows<T> running) {
  for_each_row(running.count, [&](int64_t row) {
    const T total = running.total[row];
    if (total == 0) return;
    running.scale(row, 1 / total);
    if (threadIdx.x == 0) running.highest[row] += std::log(total);
  });
}

template <class T>
struct RowProducts {
  const T* out;
  Elements grad;
  T* products;
  int64_t count;
  int64_t depth;
};

template <class T>
__global__ void row_products_kernel(const __grid_constant__ RowProducts<T> a) {
  for_each_row(a.count, [&](int64_t row) {
    const int64_t first = row * a.depth;
    const T sum = row_sum<T>(
        a.depth, [&](int64_t i) { return a.out[first + i] * a.grad.template load<T>(first + i); });
    if (threadIdx.x == 0) a.products[row] = sum;
  });
}

template <class T>
struct ThroughSoftmaxArguments {
  TileRows rows;
  const T* lse;
  const T* expected;
  const T* scores;
  const T* grad_weights;
  Elements weights;
  Elements grad_scores;
};

template <class T>
__global__ void __launch_bounds__(kLargestTeam, 1)
    through_softmax_kernel(const __grid_constant__ ThroughSoftmaxArguments<T> a) {
  for_each_row(a.rows.count, [&](int64_t r) {
    QueryRow row(a.rows, r);
    const T lse = a.lse[row.number()];
    const T shift = lse == -kInfinity<T> ? T(0) : lse;
    const T expected = a.expected[row.number()];
    for_each_column(a.rows.width, [&](int64_t i) {
      const int64_t at = r * a.rows.leading + i;
      T weight = 0;
      T grad_score = 0;
      if (row.sees(i)) {
        const T factor = row.template dropout_factor<T>(i);
        weight = std::exp(a.scores[at] - shift);
        grad_score = weight * (a.grad_weights[at] * factor - expected);
        weight *= factor;
      }
      a.weights.store(at, weight);
      a.grad_scores.store(at, grad_score);
    });
  });
}

}  // namespace

void weigh_scores(const GpuMask& mask, const AttentionTile& tile, const Tensor& scores,
                  const Tensor& weights, const RunningSoftmax& running) {
  const TileRows rows(mask, tile, scores);
  with_float_type(scores.dtype(), [&]<class T>(T) {
    launch(weigh_kernel<T>, team_each(rows.count, rows.width),
           {rows, on_gpu<T>(scores), Elements(weights), RunningRows<T>(running)});
  });
}

void finish_softmax(const RunningSoftmax& running) {
  with_float_type(running.out.dtype(), [&]<class T>(T) {
    const RunningRows<T> rows(running);
    launch(finish_kernel<T>, team_each(rows.count, rows.depth), rows);
  });
}

Tensor row_products(const Tensor& out, const Tensor& grad) {
  Tensor products = Tensor::empty(out.shape().slice(0, 2), out.dtype(), Device::cuda);
  const int64_t depth = out.shape()[2];
  with_float_type(out.dtype(), [&]<class T>(T) {
    launch(row_products_kernel<T>, team_each(products.numel(), depth),
           {on_gpu<T>(out), Elements(grad), on_gpu<T>(products), products.numel(), depth});
  });
  return products;
}

void through_softmax(const GpuMask& mask, const AttentionTile& tile, const Tensor& lse,
                     const Tensor& expected, const TileGradients& matrices) {
  const TileRows rows(mask, tile, matrices.scores);
  with_float_type(lse.dtype(), [&]<class T>(T) {
    launch(through_softmax_kernel<T>, team_each(rows.count, rows.width),
           {rows, on_gpu<T>(lse), on_gpu<T>(expected), on_gpu<T>(matrices.scores),
            on_gpu<T>(matrices.grad_weights), Elements(matrices.weights),
            Elements(matrices.grad_scores)});
  });
}

}  // namespace tessera::detail::cuda
