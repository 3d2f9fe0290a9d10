#include "tessera/tensor/cpu/attention_changes.h"

#include <cmath>

#include "tessera/tensor/cpu/attention_mask.h"
#include "tessera/tensor/cpu/halves.h"
#include "tessera/tensor/cpu/row_math.h"
#include "tessera/tensor/detail/kernels.h"

namespace tessera::detail::cpu {
namespace {

/// Calls `body(i, i * step)` for each i below `count`, in vectors where the step is 1.
template <class Body>
[[gnu::always_inline]] inline void in_steps(int64_t count, int64_t step, const Body& body) {
  if (step == 1) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) body(i, i);
  } else {
    for (int64_t i = 0; i < count; ++i) body(i, i * step);
  }
}

template <class T, class Stored>
void add_elements(T* to, int64_t count, const Stored* from, int64_t step) {
  if constexpr (std::is_floating_point_v<Stored>) {
    in_steps(count, step, [&](int64_t i, int64_t at) { to[i] += static_cast<T>(from[at]); });
  } else {
    in_vectors<float>(count, [&](int64_t first, int64_t n) {
      Stored halves[kLanes<float>] = {};
      in_steps(n, step, [&](int64_t i, int64_t at) { halves[i] = from[first * step + at]; });
      const Floats terms = load(static_cast<const Stored*>(halves));
      for (int64_t i = 0; i < n; ++i) to[first + i] += terms[i];
    });
  }
}

}  // namespace

template <class T>
template <class Body>
void RowChanges<T>::for_each_stretch(const Body& body) const {
  const int64_t* positions = problem_.key_positions.data() + keys_.begin;
  for (int64_t first = 0, end = 0; first < keys_.size(); first = end) {
    const auto follows = [&](int64_t i) { return positions[i] - positions[first] == i - first; };
    // Positions ascend, so if the last one follows, then all do.
    end = follows(keys_.size() - 1) ? keys_.size() : first + 1;
    while (end < keys_.size() && follows(end)) ++end;
    body(first, end - first, positions[first]);
  }
}

template <class T>
template <class Stored, class Body>
void RowChanges<T>::for_each_stretch_of(const Tensor& matrix, const Body& body) const {
  Stored* row = output<Stored>(matrix) + batch_ * broadcast_stride(matrix, 0) +
                head_ * broadcast_stride(matrix, 1) + query_ * broadcast_stride(matrix, 2);
  const int64_t step = broadcast_stride(matrix, 3);
  for_each_stretch([&](int64_t first, int64_t count, int64_t position) {
    body(first, count, row + step * (changes_.has_all_columns ? position : keys_.begin + first),
         step);
  });
}

template <class T>
void RowChanges<T>::cap(T* scores, T* tangents) const {
  const auto limit = static_cast<T>(changes_.softcap);
  const int64_t count = keys_.size();
  for (int64_t i = 0; i < count; ++i) scores[i] /= limit;
  row_function<T>(MapOp::tanh)(count, scores, scores, scores, tangents);
  for (int64_t i = 0; i < count; ++i) scores[i] = limit * tangents[i];
}

template <class T>
template <class Stored>
void RowChanges<T>::add_bias(T* scores) const {
  for_each_stretch_of<Stored>(changes_.bias,
                              [&](int64_t first, int64_t count, const Stored* bias, int64_t step) {
                                add_elements(scores + first, count, bias, step);
                              });
}

template <class T>
void RowChanges<T>::subtract_distances(T* scores) const {
  const T slope = input<T>(changes_.slopes)[head_];
  for_each_stretch([&](int64_t first, int64_t count, int64_t position) {
    const auto gap = static_cast<T>(position - problem_.query_positions[query_]);
    // Only 32-bit integers are converted in vectors.
    for (int i = 0; i < static_cast<int>(count); ++i) {
      scores[first + i] -= slope * std::abs(gap + static_cast<T>(i));
    }
  });
}

template <class T>
void RowChanges<T>::hide(T* scores) const {
  for_each_stretch_of<uint8_t>(
      changes_.mask, [&](int64_t first, int64_t count, const uint8_t* seen, int64_t step) {
        T* own = scores + first;
        in_steps(count, step, [&](int64_t i, int64_t at) {
          const T score = own[i];
          own[i] = seen[at] != 0 ? score : kNothing<T>;
        });
      });
}

template <class T>
void RowChanges<T>::apply(T* scores, T* tangents) const {
  if (changes_.softcap != 0) cap(scores, tangents);
  if (changes_.bias.defined()) {
    const DType dtype = changes_.bias.dtype();
    if (dtype == DType::float32) add_bias<float>(scores);
    if (dtype == DType::float64) add_bias<double>(scores);
    if (dtype == DType::bfloat16) add_bias<BFloat16>(scores);
    if (dtype == DType::float16) add_bias<Float16>(scores);
  }
  if (changes_.slopes.defined()) subtract_distances(scores);
  if (changes_.mask.defined()) hide(scores);
}

template <class T>
void RowChanges<T>::backward(T* grads, const T* tangents) const {
  if (changes_.grad_bias.defined()) {
    for_each_stretch_of<T>(
        changes_.grad_bias, [&](int64_t first, int64_t count, T* sums, int64_t step) {
          in_steps(count, step, [&](int64_t i, int64_t at) { sums[at] += grads[first + i]; });
        });
  }
  if (changes_.softcap == 0) return;
  const int64_t count = keys_.size();
  for (int64_t i = 0; i < count; ++i) grads[i] *= 1 - tangents[i] * tangents[i];
}

template class RowChanges<float>;
template class RowChanges<double>;

}  // namespace tessera::detail::cpu
