// Softmax and cross-entropy. A row is read more than once, the later times from the cache. `Stored`
// is the type of the contiguous [rows, width], and `T` that of the arithmetic.

#include "tessera/tensor/cuda/packs.cuh"

namespace tessera::detail::cuda {
namespace {

/// The shape that a kernel's matrices share.
struct Matrices {
  template <class... Others>
  explicit Matrices(const Tensor& x, const Others&... others)
      : rows(x.size(0)), width(x.size(1)), packs(RowPacks::of(width, x, others...)) {}

  Grid grid() const { return packs.teams(rows); }

  int64_t rows;
  int64_t width;
  RowPacks packs;
};

template <class T, class Stored>
__device__ T total_of_exponentials(const RowPacks& packs, const Stored* row, T shift) {
  return packs.sum<T>([&](const Columns& columns) {
    const RowPack<T> x = columns.load<T>(row);
    return columns.sum<T>([&](int i) { return std::exp(x[i] - shift); });
  });
}

template <class Stored>
struct SoftmaxArguments : Matrices {
  const Stored* x;
  Stored* out;
  bool logarithm;
};

template <class Stored, class T>
__global__ void softmax_kernel(const __grid_constant__ SoftmaxArguments<Stored> a) {
  for_each_row(a.rows, [&](int64_t row) {
    const Stored* own = a.x + row * a.width;
    const T top = a.packs.template maximum<T>(own);
    const T total = total_of_exponentials(a.packs, own, top);
    const T log_total = std::log(total);
    a.packs.for_each([&](const Columns& columns) {
      const RowPack<T> x = columns.load<T>(own);
      columns.store(a.out + row * a.width, [&](int i) {
        return a.logarithm ? x[i] - top - log_total : std::exp(x[i] - top) / total;
      });
    });
  });
}

template <class Stored>
struct SoftmaxBackwardArguments : Matrices {
  const Stored* y;
  const Stored* grad;
  Stored* out;
  bool logarithm;
};

template <class Stored, class T>
__global__ void softmax_backward_kernel(
    const __grid_constant__ SoftmaxBackwardArguments<Stored> a) {
  for_each_row(a.rows, [&](int64_t row) {
    const int64_t start = row * a.width;
    const T total = a.packs.template sum<T>([&](const Columns& columns) {
      const RowPack<T> y = columns.load<T>(a.y + start);
      const RowPack<T> grad = columns.load<T>(a.grad + start);
      return columns.sum<T>([&](int i) { return a.logarithm ? grad[i] : grad[i] * y[i]; });
    });
    a.packs.for_each([&](const Columns& columns) {
      const RowPack<T> y = columns.load<T>(a.y + start);
      const RowPack<T> grad = columns.load<T>(a.grad + start);
      columns.store(a.out + start, [&](int i) {
        return a.logarithm ? grad[i] - std::exp(y[i]) * total : y[i] * (grad[i] - total);
      });
    });
  });
}

template <class Stored, class T>
struct ExponentialsArguments : Matrices {
  const Stored* x;
  const T* shift;
  T* out;
};

template <class Stored, class T>
__global__ void sum_exponentials_kernel(
    const __grid_constant__ ExponentialsArguments<Stored, T> a) {
  for_each_row(a.rows, [&](int64_t row) {
    const T total = total_of_exponentials(a.packs, a.x + row * a.width, a.shift[row]);
    if (threadIdx.x == 0) a.out[row] = total;
  });
}

template <class Stored, class T>
struct CrossEntropyArguments : Matrices {
  const Stored* logits;
  const T* normalizer;
  const T* scale;
  const T* of_target;
  const int64_t* target;
  Stored* out;
};

template <class Stored, class T>
__global__ void cross_entropy_backward_kernel(
    const __grid_constant__ CrossEntropyArguments<Stored, T> a) {
  for_each_row(a.rows, [&](int64_t row) {
    const T normalizer = a.normalizer[row];
    const T scale = a.scale[row];
    const T of_target = a.of_target[row];
    const int64_t target = a.target[row];
    a.packs.for_each([&](const Columns& columns) {
      const RowPack<T> logits = columns.load<T>(a.logits + row * a.width);
      columns.store(a.out + row * a.width, [&](int i) {
        const T share = std::exp(logits[i] - normalizer) * scale;
        return columns.at(i) == target ? share - of_target : share;
      });
    });
  });
}

}  // namespace

void CudaKernels::softmax(const Tensor& x, bool logarithm, const Tensor& out) const {
  const Matrices shape(x, out);
  with_stored_float(x.dtype(), [&]<class Stored, class T> {
    launch(softmax_kernel<Stored, T>, shape.grid(),
           {shape, on_gpu<Stored>(x), on_gpu<Stored>(out), logarithm});
  });
}

void CudaKernels::softmax_backward(const Tensor& y, const Tensor& grad, bool logarithm,
                                   const Tensor& out) const {
  const Matrices shape(y, grad, out);
  with_stored_float(y.dtype(), [&]<class Stored, class T> {
    launch(softmax_backward_kernel<Stored, T>, shape.grid(),
           {shape, on_gpu<Stored>(y), on_gpu<Stored>(grad), on_gpu<Stored>(out), logarithm});
  });
}

void CudaKernels::sum_exponentials(const Tensor& x, const Tensor& shift, const Tensor& out) const {
  const Matrices shape(x);
  with_stored_float(x.dtype(), [&]<class Stored, class T> {
    launch(sum_exponentials_kernel<Stored, T>, shape.grid(),
           {shape, on_gpu<Stored>(x), on_gpu<T>(shift), on_gpu<T>(out)});
  });
}

void CudaKernels::cross_entropy_backward(const CrossEntropyGradient& problem,
                                         const Tensor& out) const {
  const Matrices shape(problem.logits, out);
  with_stored_float(out.dtype(), [&]<class Stored, class T> {
    launch(cross_entropy_backward_kernel<Stored, T>, shape.grid(),
           {shape, on_gpu<Stored>(problem.logits), on_gpu<T>(problem.normalizer),
            on_gpu<T>(problem.scale), on_gpu<T>(problem.of_target), on_gpu<int64_t>(problem.target),
            on_gpu<Stored>(out)});
  });
}

}  // namespace tessera::detail::cuda
