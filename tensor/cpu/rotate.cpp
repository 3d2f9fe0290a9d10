#include "tessera/tensor/cpu/cpu_kernels.h"
#include "tessera/tensor/cpu/vector.h"
#include "tessera/tensor/cpu/wide_rows.h"

namespace tessera::detail::cpu {
namespace {

template <class T>
[[gnu::flatten]] void rotate_row(const T* x, const T* cosines, const T* sines, T sign, int64_t half,
                                 T* y) {
  in_vectors<T>(half, [&](int64_t i, int64_t n) {
    const Vector<T> a = load(x + i, n);
    const Vector<T> b = load(x + half + i, n);
    const Vector<T> cosine = load(cosines + i, n);
    const Vector<T> sine = sign * load(sines + i, n);
    store(a * cosine - b * sine, y + i, n);
    store(b * cosine + a * sine, y + half + i, n);
  });
}

}  // namespace

void CpuKernels::rotate(const Tensor& x, const Tensor& cosines, const Tensor& sines, bool backwards,
                        const Tensor& out) const {
  const Shape& shape = x.shape();
  with_float_type(x.dtype(), [&]<class T>(T) {
    parallel_for(shape[0] * shape[1], shape[2] * shape[3], [&](int64_t begin, int64_t end) {
      WideRows<T> from(x);
      WideRows<T> to(out);
      for (int64_t outer = begin; outer < end; ++outer) {
        const int64_t i = outer / shape[1];
        const int64_t j = outer % shape[1];
        for (int64_t k = 0; k < shape[2]; ++k) {
          const auto offset = [&](const Tensor& t) {
            return i * t.strides()[0] + j * t.strides()[1] + k * t.strides()[2];
          };
          to.write(offset(out), [&](T* y) {
            rotate_row(from.read(offset(x)), input<T>(cosines) + offset(cosines),
                       input<T>(sines) + offset(sines), T(backwards ? -1 : 1), shape[3] / 2, y);
          });
        }
      }
    });
  });
}

}  // namespace tessera::detail::cpu
