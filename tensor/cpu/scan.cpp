#include <algorithm>

#include "tessera/tensor/cpu/cpu_kernels.h"
#include "tessera/tensor/cpu/parallel.h"

namespace tessera::detail::cpu {

void CpuKernels::scan(const Tensor& x, const Tensor& out) const {
  const int64_t count = x.shape()[1];
  const int64_t inner = x.shape()[2];
  with_compute_type(x.dtype(), [&]<class T>(T) {
    parallel_for(x.shape()[0], count * inner, [&](int64_t begin, int64_t end) {
      // A running sum cannot be halved like a plain one, so it is kept wider.
      std::vector<std::conditional_t<std::is_integral_v<T>, uint64_t, double>> totals(inner);
      for (int64_t row = begin * count; row < end * count; ++row) {
        if (row % count == 0) std::ranges::fill(totals, 0);
        const T* from = input<T>(x) + row * inner;
        T* to = output<T>(out) + row * inner;
        for (int64_t i = 0; i < inner; ++i) to[i] = static_cast<T>(totals[i] += from[i]);
      }
    });
  });
}

}  // namespace tessera::detail::cpu
