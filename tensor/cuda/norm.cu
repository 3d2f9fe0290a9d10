// A row is read more than once, the later times from the cache.

#include "tessera/tensor/cuda/packs.cuh"

namespace tessera::detail::cuda {
namespace {

template <class T>
struct RowStatistics {
  T mean;
  T scale;

  __device__ T normalized(T x) const { return (x - mean) * scale; }
};

/// Those columns of a weight or bias, or `absent` in each if there is none.
template <class T>
__device__ __forceinline__ RowPack<T> load_or(T absent, const Elements& vector,
                                              const Columns& columns) {
  RowPack<T> pack;
  for (T& value : pack.values) value = absent;
  if (vector.data) vector.as_floats([&](const auto* data) { pack = columns.load<T>(data); });
  return pack;
}

/// `Stored` is the type of x and of all tensors of its shape, and `T` that of the arithmetic.
template <class Stored, class T>
struct NormRows {
  NormRows(const NormProblem& problem, const Tensor& other, const Tensor& out)
      : x(on_gpu<Stored>(problem.x)),
        weight(problem.weight),
        rows(problem.x.shape()[0]),
        width(problem.x.shape()[1]),
        packs(RowPacks::of(width, problem.x, problem.weight, other, out)),
        eps(static_cast<T>(problem.eps)),
        centered(problem.centered) {}

  /// `term` gives the sum over a pack.
  template <class Term>
  __device__ T mean_of(const Term& term) const {
    return packs.sum<T>(term) / static_cast<T>(width);
  }

  __device__ RowStatistics<T> statistics(const Stored* row) const {
    const auto mean_over_row = [&](const auto& term) {
      return mean_of([&](const Columns& columns) {
        const RowPack<T> values = columns.load<T>(row);
        return columns.sum<T>([&](int i) { return term(values[i]); });
      });
    };
    const T mean = centered ? mean_over_row([](T value) { return value; }) : T(0);
    const T variance = mean_over_row([&](T value) { return (value - mean) * (value - mean); });
    return {mean, 1 / std::sqrt(variance + eps)};
  }

  const Stored* x;
  Elements weight;
  int64_t rows;
  int64_t width;
  RowPacks packs;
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
    norm.packs.for_each([&](const Columns& columns) {
      const RowPack<T> values = columns.load<T>(x);
      const RowPack<T> weight = load_or<T>(1, norm.weight, columns);
      // Adding -0 changes nothing, not even the sign of a zero.
      const RowPack<T> bias = load_or<T>(-0.0, a.bias, columns);
      columns.store(a.out + row * norm.width,
                    [&](int i) { return statistics.normalized(values[i]) * weight[i] + bias[i]; });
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
    // Returns `use(f)`, where f(i) is `term` of the weighted gradient and the normalised x.
    const auto with_pack = [&](const Columns& columns, const auto& term, const auto& use) {
      const RowPack<T> grad = columns.load<T>(a.grad + row * norm.width);
      const RowPack<T> values = columns.load<T>(x);
      const RowPack<T> weight = load_or<T>(1, norm.weight, columns);
      return use(
          [&](int i) { return term(grad[i] * weight[i], statistics.normalized(values[i])); });
    };
    const auto mean_of = [&](const auto& term) {
      return norm.mean_of([&](const Columns& columns) {
        return with_pack(columns, term, [&](const auto& f) { return columns.sum<T>(f); });
      });
    };
    const T along = mean_of([](T grad, T normalized) { return grad * normalized; });
    const T mean = norm.centered ? mean_of([](T grad, T /*normalized*/) { return grad; }) : T(0);
    norm.packs.for_each([&](const Columns& columns) {
      with_pack(
          columns,
          [&](T grad, T normalized) {
            return (grad - mean - normalized * along) * statistics.scale;
          },
          [&](const auto& f) { columns.store(a.grad_x + row * norm.width, f); });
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
    const NormRows<Stored, T> rows(problem, bias, out);
    launch(norm_kernel<Stored, T>, rows.packs.teams(rows.rows),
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
        NormRows<Stored, T>(problem, grad, grad_x), on_gpu<Stored>(grad), on_gpu<Stored>(grad_x),
        on_gpu<RowStatistics<T>>(statistics),       rows_in_band,         on_gpu<T>(bands)};
    launch(norm_backward_kernel<Stored, T>, a.norm.packs.teams(rows), a);
    launch(norm_weight_kernel<Stored, T>, thread_each(bands.numel()), a);
  });
  reduce(ReduceOp::sum, 0, bands, grad_weight);
}

}  // namespace tessera::detail::cuda
