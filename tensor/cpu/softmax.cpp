// Softmax and cross-entropy. A row stays in the cache between its passes.

#include "tessera/tensor/cpu/cpu_kernels.h"
#include "tessera/tensor/cpu/row_math.h"
#include "tessera/tensor/cpu/vector.h"
#include "tessera/tensor/cpu/wide_rows.h"

namespace tessera::detail::cpu {
namespace {

/// An exponential costs about as much as this many additions.
constexpr int64_t kExpWork = 4;

/// The sum of exp(x[i] - shift). It keeps the terms if there is a place for them.
template <class T>
[[gnu::flatten]] T sum_of_exponentials(const T* x, int64_t count, T shift, T* terms) {
  // Block by block, so that the error of a long row stays that of a short one.
  double total = 0;
  for (int64_t first = 0; first < count; first += kBlock) {
    Vector<T> sum = {};
    in_vectors<T>(std::min(kBlock, count - first), [&](int64_t i, int64_t n) {
      const Vector<T> term = exp_of(load(x + first + i, n) - shift);
      if (terms != nullptr) store(term, terms + first + i, n);
      sum += first_lanes(term, n, T(0));
    });
    total += sum_of_lanes<T>(sum);
  }
  return static_cast<T>(total);
}

template <class T>
void softmax_row(const T* x, int64_t count, bool logarithm, T* y) {
  const T shift = greatest(-std::numeric_limits<T>::infinity(), x, count);
  const T total = sum_of_exponentials(x, count, shift, logarithm ? nullptr : y);
  if (logarithm) {
    const T log_total = std::log(total);
    for (int64_t i = 0; i < count; ++i) y[i] = (x[i] - shift) - log_total;
  } else {
    const T scale = 1 / total;
    for (int64_t i = 0; i < count; ++i) y[i] *= scale;
  }
}

template <class T>
[[gnu::flatten]] void softmax_backward_row(const T* y, const T* g, int64_t count, bool logarithm,
                                           T* out) {
  if (logarithm) {
    const T total = sum_of<T>(count, [g](int64_t i) { return g[i]; });
    in_vectors<T>(count, [&](int64_t i, int64_t n) {
      store(load(g + i, n) - exp_of(load(y + i, n)) * total, out + i, n);
    });
  } else {
    const T expected = dot(y, g, count);
    for (int64_t i = 0; i < count; ++i) out[i] = y[i] * (g[i] - expected);
  }
}

template <class T>
[[gnu::flatten]] void scaled_exponentials(const T* x, int64_t count, T shift, T scale, T* out) {
  in_vectors<T>(count, [&](int64_t i, int64_t n) {
    store(exp_of(load(x + i, n) - shift) * scale, out + i, n);
  });
}

/// Calls `body(T{}, begin, end)` for stretches of the rows of `x`, with its compute type.
template <class Body>
void for_rows(const Tensor& x, const Body& body) {
  with_float_type(x.dtype(), [&](auto type) {
    parallel_for(x.shape()[0], kExpWork * x.shape()[1],
                 [&](int64_t begin, int64_t end) { body(type, begin, end); });
  });
}

}  // namespace

void CpuKernels::softmax(const Tensor& x, bool logarithm, const Tensor& out) const {
  const int64_t n = x.shape()[1];
  for_rows(x, [&]<class T>(T, int64_t begin, int64_t end) {
    WideRows<T> from(x);
    WideRows<T> to(out);
    for (int64_t r = begin; r < end; ++r) {
      to.write(r * n, [&](T* y) { softmax_row(from.read(r * n), n, logarithm, y); });
    }
  });
}

void CpuKernels::softmax_backward(const Tensor& y, const Tensor& grad, bool logarithm,
                                  const Tensor& out) const {
  const int64_t n = y.shape()[1];
  for_rows(y, [&]<class T>(T, int64_t begin, int64_t end) {
    WideRows<T> results(y);
    WideRows<T> grads(grad);
    WideRows<T> to(out);
    for (int64_t r = begin; r < end; ++r) {
      to.write(r * n, [&](T* row) {
        softmax_backward_row(results.read(r * n), grads.read(r * n), n, logarithm, row);
      });
    }
  });
}

void CpuKernels::sum_exponentials(const Tensor& x, const Tensor& shift, const Tensor& out) const {
  const int64_t n = x.shape()[1];
  for_rows(x, [&]<class T>(T, int64_t begin, int64_t end) {
    WideRows<T> from(x);
    for (int64_t r = begin; r < end; ++r) {
      output<T>(out)[r] = sum_of_exponentials<T>(from.read(r * n), n, input<T>(shift)[r], nullptr);
    }
  });
}

void CpuKernels::cross_entropy_backward(const CrossEntropyGradient& problem,
                                        const Tensor& out) const {
  const int64_t n = out.shape()[1];
  for_rows(out, [&]<class T>(T, int64_t begin, int64_t end) {
    WideRows<T> from(problem.logits);
    WideRows<T> to(out);
    for (int64_t r = begin; r < end; ++r) {
      to.write(r * n, [&](T* row) {
        scaled_exponentials(from.read(r * n), n, input<T>(problem.normalizer)[r],
                            input<T>(problem.scale)[r], row);
        const int64_t target = input<int64_t>(problem.target)[r];
        if (target >= 0) row[target] -= input<T>(problem.of_target)[r];
      });
    }
  });
}

}  // namespace tessera::detail::cpu
