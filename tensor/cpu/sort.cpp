#include <numeric>

#include "tessera/tensor/cpu/cpu_kernels.h"
#include "tessera/tensor/cpu/parallel.h"

namespace tessera::detail::cpu {

void CpuKernels::sort(const Tensor& x, bool descending, const Tensor& out) const {
  const int64_t width = x.shape()[1];
  const int64_t count = out.shape()[1];
  with_compute_type(x.dtype(), [&]<class T>(T) {
    parallel_for(x.shape()[0], 16 * width, [&](int64_t begin, int64_t end) {
      std::vector<int64_t> order(width);
      for (int64_t row = begin; row < end; ++row) {
        const T* values = input<T>(x) + row * width;
        const auto less = [values](int64_t a, int64_t b) {
          return values[a] < values[b] || (is_nan(values[b]) && !is_nan(values[a]));
        };
        const auto before = [&](int64_t a, int64_t b) {
          if (less(a, b)) return !descending;
          return less(b, a) ? descending : a < b;
        };
        std::iota(order.begin(), order.end(), 0);
        std::nth_element(order.begin(), order.begin() + count, order.end(), before);
        std::sort(order.begin(), order.begin() + count, before);
        std::copy_n(order.begin(), count, output<int64_t>(out) + row * count);
      }
    });
  });
}

}  // namespace tessera::detail::cpu
