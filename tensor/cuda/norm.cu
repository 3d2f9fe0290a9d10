// A row is read more than once, the later times from the cache.

#include "tessera/tensor/cuda/elements.cuh"
#include "tessera/tensor/cuda/teams.cuh"

namespace tessera::detail::cuda {
namespace {

template <class T>
struct RowStatistics {
  T mean;
  T scale;

  __device__ T normalized(T x) const { return (x - mean) * scale; }
};

/// `Stored` is the type of x and of all tensors of its shape, and `T` that of the arithmetic.
template <class Stored, class T>
struct NormRows {
  explicit NormRows(const NormProblem& problem)
      : x(on_gpu<Stored>(problem.x)),
        weight(problem.weight),
        rows(problem.x.shape()[0]),
        width(problem.x.shape()[1]),
        eps(static_cast<T>(problem.eps)),
        centered(problem.centered) {}

  template <class Term>
  __device__ T mean_of(const Term& term) const {
    return row_sum<T>(width, term) / static_cast<T>(width);
  }

  __device__ RowStatistics<T> statistics(const Stored* row) const {
    const T mean = centered ? mean_of([&](int64_t i) { return T(row[i]); }) : T(0);
    const T variance = mean_of([&](int64_t i) { return (T(row[i]) - mean) * (T(row[i]) - mean); });
    return {mean, 1 / std::sqrt(variance + eps)};
  }

  __device__ T weighted(T value, int64_t column) const {
    return weight.data ? value * weight.load_float<T>(column) : value;
  }

  const Stored* x;
  Elements weight;
  int64_t rows;
  int64_t width;
  T eps;
  bool centered;
};

template <class Stored, class T>
struct NormArguments {
  NormRows<Stored, T> norm;
  Elements bias;
  Stored* out;
};

template <class Stored, class T>
__global__ void norm_kernel(const __grid_constant__ NormArguments<Stored, T> a) {
  const NormRows<Stored, T>& norm = a.norm;
  for_each_row(norm.rows, [&](int64_t row) {
    const Stored* x = norm.x + row * norm.width;
    const RowStatistics<T> statistics = norm.statistics(x);
    for_each_column(norm.width, [&](int64_t i) {
      const T value = norm.weighted(statistics.normalized(T(x[i])), i);
      a.out[row * norm.width + i] =
          Stored(a.bias.data ? value + a.bias.template load_float<T>(i) : value);
    });
  });
}

template <class Stored, class T>
struct NormBackwardArguments {
  NormRows<Stored, T> norm;
  const Stored* grad;
  Stored* grad_x;
  RowStatistics<T>* statistics;
  int64_t rows_in_band;
  /// [bands, width]: what each band of rows adds to the weight's gradient.
  T* band_sums;
};

template <class Stored, class T>
__global__ void norm_backward_kernel(const __grid_constant__ NormBackwardArguments<Stored, T> a) {
  const NormRows<Stored, T>& norm = a.norm;
  for_each_row(norm.rows, [&](int64_t row) {
    const Stored* x = norm.x + row * norm.width;
    const RowStatistics<T> statistics = norm.statistics(x);
    if (threadIdx.x == 0) a.statistics[row] = statistics;
    const auto grad = [&](int64_t i) { return norm.weighted(T(a.grad[row * norm.width + i]), i); };
    const T along =
        norm.mean_of([&](int64_t i) { return grad(i) * statistics.normalized(T(x[i])); });
    const T mean = norm.centered ? norm.mean_of(grad) : T(0);
    for_each_column(norm.width, [&](int64_t i) {
      a.grad_x[row * norm.width + i] =
          Stored((grad(i) - mean - statistics.normalized(T(x[i])) * along) * statistics.scale);
    });
  });
}

template <class Stored, class T>
__global__ void norm_weight_kernel(const __grid_constant__ NormBackwardArguments<Stored, T> a) {
  const int64_t width = a.norm.width;
  for_each_item(ceil_div(a.norm.rows, a.rows_in_band) * width, [&](int64_t element) {
    const int64_t first = element / width * a.rows_in_band;
    const int64_t column = element % width;
    T sum = 0;
#pragma unroll 8
    for (int64_t row = first; row < lesser(first + a.rows_in_band, a.norm.rows); ++row) {
      sum += T(a.grad[row * width + column]) *
             a.statistics[row].normalized(T(a.norm.x[row * width + column]));
    }
    a.band_sums[element] = sum;
  });
}

}  // namespace

void CudaKernels::norm(const NormProblem& problem, const Tensor& bias, const Tensor& out) const {
  with_stored_float(out.dtype(), [&]<class Stored, class T> {
    const NormRows<Stored, T> rows(problem);
    launch(norm_kernel<Stored, T>, team_each(rows.rows, rows.width),
           {rows, Elements(bias), on_gpu<Stored>(out)});
  });
}

void CudaKernels::norm_backward(const NormProblem& problem, const Tensor& grad,
                                const Tensor& grad_x, const Tensor& grad_weight) const {
  const int64_t rows = problem.x.shape()[0];
  const int64_t width = problem.x.shape()[1];
  // One launch sums up to 512 bands. No band is so long that its sum loses much.
  const int64_t rows_in_band = std::clamp<int64_t>(ceil_div(rows, 512), 32, 256);
  const DType wide = grad_weight.dtype();
  const Tensor statistics = Tensor::empty({rows, 2}, wide, Device::cuda);
  const Tensor bands = Tensor::empty({1, ceil_div(rows, rows_in_band), width}, wide, Device::cuda);
  with_stored_float(grad.dtype(), [&]<class Stored, class T> {
    const NormBackwardArguments<Stored, T> a{
        NormRows<Stored, T>(problem),         on_gpu<Stored>(grad), on_gpu<Stored>(grad_x),
        on_gpu<RowStatistics<T>>(statistics), rows_in_band,         on_gpu<T>(bands)};
    launch(norm_backward_kernel<Stored, T>, team_each(rows, width), a);
    launch(norm_weight_kernel<Stored, T>, thread_each(bands.numel()), a);
  });
  reduce(ReduceOp::sum, 0, bands, grad_weight);
}

}  // namespace tessera::detail::cuda
