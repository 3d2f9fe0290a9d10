#include "tessera/tensor/cpu/cpu_kernels.h"
#include "tessera/tensor/cpu/parallel.h"
#include "tessera/tensor/cpu/row_math.h"

namespace tessera::detail::cpu {
namespace {

template <class T, class Term>
T mean_of(int64_t count, const Term& term) {
  return sum_of<T>(count, term) / static_cast<T>(count);
}

/// Writes the normalised row to `out` and returns the factor by which it was scaled.
template <class T>
T normalize(const NormProblem& problem, int64_t row, T* out) {
  const int64_t width = problem.x.shape()[1];
  const T* x = input<T>(problem.x) + row * width;
  const T mean = problem.centered ? mean_of<T>(width, [&](int64_t i) { return x[i]; }) : T(0);
  const T variance = mean_of<T>(width, [&](int64_t i) { return (x[i] - mean) * (x[i] - mean); });
  const T scale = 1 / std::sqrt(variance + static_cast<T>(problem.eps));
  for (int64_t i = 0; i < width; ++i) out[i] = (x[i] - mean) * scale;
  return scale;
}

template <class T>
void norm_as(const NormProblem& problem, const T* bias, T* out) {
  const int64_t width = problem.x.shape()[1];
  const T* weight = input<T>(problem.weight);
  parallel_for(problem.x.shape()[0], width, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      T* y = out + row * width;
      normalize(problem, row, y);
      for (int64_t i = 0; weight && i < width; ++i) y[i] *= weight[i];
      for (int64_t i = 0; bias && i < width; ++i) y[i] += bias[i];
    }
  });
}

template <class T>
void backward_rows(const NormProblem& problem, Run rows, const T* grad, T* grad_x, double* total) {
  const int64_t width = problem.x.shape()[1];
  const T* weight = input<T>(problem.weight);
  std::vector<T> normal(width);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const T scale = normalize(problem, row, normal.data());
    const T* g = grad + row * width;
    T* dx = grad_x + row * width;
    for (int64_t i = 0; i < width; ++i) total[i] += g[i] * normal[i];
    for (int64_t i = 0; i < width; ++i) dx[i] = weight ? g[i] * weight[i] : g[i];
    const T along = dot(dx, normal.data(), width) / static_cast<T>(width);
    const T mean = problem.centered ? mean_of<T>(width, [&](int64_t i) { return dx[i]; }) : T(0);
    for (int64_t i = 0; i < width; ++i) dx[i] = (dx[i] - mean - normal[i] * along) * scale;
  }
}

template <class T>
void norm_backward_as(const NormProblem& problem, const T* grad, T* grad_x, T* grad_weight) {
  const int64_t rows = problem.x.shape()[0];
  const int64_t width = problem.x.shape()[1];
  const auto threads = static_cast<int>(std::min<int64_t>(threads_for(rows * width), rows));
  // The rows are many, so each thread's sum is kept wider than they are.
  std::vector<double> totals(threads * width);
  on_threads(threads, [&](int t) {
    backward_rows(problem, {rows * t / threads, rows * (t + 1) / threads}, grad, grad_x,
                  totals.data() + t * width);
  });
  for (int64_t i = 0; i < width; ++i) {
    for (int t = 1; t < threads; ++t) totals[i] += totals[t * width + i];
    grad_weight[i] = static_cast<T>(totals[i]);
  }
}

}  // namespace

void CpuKernels::norm(const NormProblem& problem, const Tensor& bias, const Tensor& out) const {
  with_float_type(out.dtype(),
                  [&]<class T>(T) { norm_as(problem, input<T>(bias), output<T>(out)); });
}

void CpuKernels::norm_backward(const NormProblem& problem, const Tensor& grad, const Tensor& grad_x,
                               const Tensor& grad_weight) const {
  with_float_type(grad.dtype(), [&]<class T>(T) {
    norm_backward_as(problem, input<T>(grad), output<T>(grad_x), output<T>(grad_weight));
  });
}

}  // namespace tessera::detail::cpu
