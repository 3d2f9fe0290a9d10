#include "tessera/tensor/cpu/cpu_kernels.h"
#include "tessera/tensor/cpu/row_math.h"
#include "tessera/tensor/cpu/rows.h"

// Rows that are not dense and of the compute type pass through buffers on the stack. So each op is
// compiled for three types, and not for every mix of dtypes and strides.

namespace tessera::detail::cpu {
namespace {

template <class T>
const T* loaded(const std::byte* from, DType dtype, int64_t stride, int64_t count, T* buffer) {
  if (dtype == dtype_of<T>() && stride == 1) return reinterpret_cast<const T*>(from);
  convert(from, dtype, stride, reinterpret_cast<std::byte*>(buffer), dtype_of<T>(), 1, count);
  return buffer;
}

template <class T>
void store_row(const T* from, std::byte* to, DType dtype, int64_t count) {
  convert(reinterpret_cast<const std::byte*>(from), dtype_of<T>(), 1, to, dtype, 1, count);
}

template <class T>
[[gnu::noinline]] void map_rows(RowFunction<T> function, std::span<const Tensor* const> inputs,
                                const Tensor& out) {
  const int arity = static_cast<int>(inputs.size());
  const bool direct = out.dtype() == dtype_of<T>();
  SmallVector<const Tensor*> tensors = {&out};
  tensors.append(inputs);
  const Rows rows({tensors.begin(), tensors.end()});
  rows.for_each(kBlock, [&](const Rows::Pointers& at, int64_t count) {
    alignas(64) T buffers[4][kBlock];
    const T* row[3] = {};
    for (int t = 0; t < 3; ++t) {
      row[t] = t < arity
                   ? loaded(at[t + 1], inputs[t]->dtype(), rows.stride(t + 1), count, buffers[t])
                   : row[0];
    }
    function(count, row[0], row[1], row[2], direct ? reinterpret_cast<T*>(at[0]) : buffers[3]);
    if (!direct) store_row(buffers[3], at[0], out.dtype(), count);
  });
}

template <class T>
void map_as(MapOp op, std::span<const Tensor* const> inputs, const Tensor& out) {
  const RowFunction<T> function = row_function<T>(op);
  const int64_t total = out.numel();
  if (out.dtype() != dtype_of<T>()) return map_rows(function, inputs, out);
  for (const Tensor* x : inputs) {
    const bool dense = x->dtype() == dtype_of<T>() && x->numel() == total && x->is_contiguous();
    if (!dense) return map_rows(function, inputs, out);
  }
  const T* a = input<T>(*inputs.front());
  const T* b = input<T>(*inputs[inputs.size() / 2]);
  const T* c = input<T>(*inputs.back());
  parallel_for(total, 1, [&](int64_t begin, int64_t end) {
    function(end - begin, a + begin, b + begin, c + begin, output<T>(out) + begin);
  });
}

template <class T>
void combine_as(ReduceOp op, DType dtype, std::span<const std::byte* const> terms, int64_t total,
                std::byte* out) {
  const RowFunction<T> step = row_function<T>(step_of(op));
  // Then the last step writes the result.
  const bool is_direct = dtype == dtype_of<T>() && op != ReduceOp::avg && terms.size() > 1;
  alignas(64) T buffers[2][kBlock];
  for (int64_t first = 0; first < total; first += kBlock) {
    const int64_t count = std::min(kBlock, total - first);
    const int64_t offset = first * item_size(dtype);
    const T* running = loaded(terms[0] + offset, dtype, 1, count, buffers[0]);
    for (size_t t = 1; t < terms.size(); ++t) {
      const T* next = loaded(terms[t] + offset, dtype, 1, count, buffers[1]);
      T* sums =
          is_direct && t + 1 == terms.size() ? reinterpret_cast<T*>(out + offset) : buffers[0];
      step(count, running, next, next, sums);
      running = sums;
    }
    if (is_direct) continue;
    if (op == ReduceOp::avg) {
      for (int64_t i = 0; i < count; ++i) buffers[0][i] = running[i] / static_cast<T>(terms.size());
      running = buffers[0];
    }
    store_row(running, out + offset, dtype, count);
  }
}

}  // namespace

void CpuKernels::map(MapOp op, DType compute, std::span<const Tensor* const> inputs,
                     const Tensor& out) const {
  with_compute_type(is_rare(op) ? DType::float64 : compute,
                    [&]<class T>(T) { map_as<T>(op, inputs, out); });
}

void CpuKernels::combine(ReduceOp op, DType dtype, std::span<const std::byte* const> terms,
                         int64_t count, std::byte* out) const {
  // Complex terms are only summed, part by part.
  if (is_complex(dtype)) return combine(op, real_type(dtype), terms, 2 * count, out);
  with_compute_type(compute_type(dtype),
                    [&]<class T>(T) { combine_as<T>(op, dtype, terms, count, out); });
}

}  // namespace tessera::detail::cpu
