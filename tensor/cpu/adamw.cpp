#include "tessera/tensor/cpu/cpu_kernels.h"
#include "tessera/tensor/cpu/parallel.h"

namespace tessera::detail::cpu {

void CpuKernels::adamw(const AdamWStep& step, const Tensor& grad, const Tensor& parameter,
                       const Tensor& mean, const Tensor& square) const {
  with_float_type(parameter.dtype(), [&]<class T>(T) {
    const auto number = static_cast<double>(step.number);
    const auto decay = static_cast<T>(1 - step.lr * step.weight_decay);
    const auto rate = static_cast<T>(step.lr / (1 - std::pow(step.beta1, number)));
    const auto unbias = static_cast<T>(1 / std::sqrt(1 - std::pow(step.beta2, number)));
    const auto mean_gain = static_cast<T>(1 - step.beta1);
    const auto square_gain = static_cast<T>(1 - step.beta2);
    const auto beta2 = static_cast<T>(step.beta2);
    const auto eps = static_cast<T>(step.eps);
    const T* g = input<T>(grad);
    T* p = output<T>(parameter);
    T* m = output<T>(mean);
    T* v = output<T>(square);
    parallel_for(parameter.numel(), 4, [=](int64_t begin, int64_t end) {
#pragma omp simd
      for (int64_t i = begin; i < end; ++i) {
        m[i] += mean_gain * (g[i] - m[i]);
        v[i] = beta2 * v[i] + square_gain * g[i] * g[i];
        p[i] = p[i] * decay - rate * m[i] / (std::sqrt(v[i]) * unbias + eps);
      }
    });
  });
}

}  // namespace tessera::detail::cpu
