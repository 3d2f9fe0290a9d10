#include "tessera/tensor/cpu/cpu_kernels.h"
#include "tessera/tensor/cpu/parallel.h"

namespace tessera::detail::cpu {
namespace {

/// Calls `body(update, begin, end)` for stretches that cover all tensors. The threads share out
/// their elements as one list, so that many small tensors cost one wake-up.
template <class Body>
void for_each_stretch(std::span<const Update> updates, const Body& body) {
  int64_t total = 0;
  for (const Update& update : updates) total += update.parameter.numel();
  parallel_for(total, 4, [&](int64_t begin, int64_t end) {
    for (const Update& update : updates) {
      const int64_t count = update.parameter.numel();
      if (begin < count && end > 0) body(update, std::max<int64_t>(begin, 0), std::min(end, count));
      begin -= count;
      end -= count;
    }
  });
}

template <class T>
void adamw_as(const AdamWStep& step, const Update& update, int64_t begin, int64_t end) {
  const auto number = static_cast<double>(update.step);
  const auto decay = static_cast<T>(1 - step.lr * step.weight_decay);
  const auto rate = static_cast<T>(step.lr / (1 - std::pow(step.beta1, number)));
  const auto unbias = static_cast<T>(1 / std::sqrt(1 - std::pow(step.beta2, number)));
  const auto mean_gain = static_cast<T>(1 - step.beta1);
  const auto square_gain = static_cast<T>(1 - step.beta2);
  const auto beta2 = static_cast<T>(step.beta2);
  const auto eps = static_cast<T>(step.eps);
  const T* g = input<T>(update.grad);
  T* p = output<T>(update.parameter);
  T* m = output<T>(update.moments[0]);
  T* v = output<T>(update.moments[1]);
#pragma omp simd
  for (int64_t i = begin; i < end; ++i) {
    m[i] += mean_gain * (g[i] - m[i]);
    v[i] = beta2 * v[i] + square_gain * g[i] * g[i];
    p[i] = p[i] * decay - rate * m[i] / (std::sqrt(v[i]) * unbias + eps);
  }
}

template <class T>
void sgd_as(const SgdStep& step, const Update& update, int64_t begin, int64_t end) {
  const auto rate = static_cast<T>(step.lr);
  const auto momentum = static_cast<T>(step.momentum);
  const auto decay = static_cast<T>(step.weight_decay);
  const bool nesterov = step.nesterov;
  const T* g = input<T>(update.grad);
  T* p = output<T>(update.parameter);
  T* velocity = update.moments.empty() ? nullptr : output<T>(update.moments[0]);
  for (int64_t i = begin; i < end; ++i) {
    T direction = g[i] + decay * p[i];
    if (velocity) {
      velocity[i] = momentum * velocity[i] + direction;
      direction = nesterov ? direction + momentum * velocity[i] : velocity[i];
    }
    p[i] -= rate * direction;
  }
}

}  // namespace

void CpuKernels::adamw(const AdamWStep& step, std::span<const Update> updates) const {
  for_each_stretch(updates, [&](const Update& update, int64_t begin, int64_t end) {
    with_float_type(update.grad.dtype(),
                    [&]<class T>(T) { adamw_as<T>(step, update, begin, end); });
  });
}

void CpuKernels::sgd(const SgdStep& step, std::span<const Update> updates) const {
  for_each_stretch(updates, [&](const Update& update, int64_t begin, int64_t end) {
    with_float_type(update.grad.dtype(), [&]<class T>(T) { sgd_as<T>(step, update, begin, end); });
  });
}

}  // namespace tessera::detail::cpu
