#include <algorithm>

#include "tessera/tensor/cpu/cpu_kernels.h"
#include "tessera/tensor/cpu/parallel.h"
#include "tessera/tensor/detail/scan_math.h"

namespace tessera::detail::cpu {

void CpuKernels::scan(MapOp step, const Tensor& x, const Tensor& out) const {
  const int64_t count = x.shape()[1];
  const int64_t inner = x.shape()[2];
  with_compute_type(x.dtype(), [&]<class T>(T) {
    parallel_for(x.shape()[0], count * inner, [&](int64_t begin, int64_t end) {
      using Total = ScanTotal<T>;
      std::vector<Total> totals(inner);
      for (int64_t row = begin * count; row < end * count; ++row) {
        if (row % count == 0) std::ranges::fill(totals, scan_start<Total>(step));
        const T* from = input<T>(x) + row * inner;
        T* to = output<T>(out) + row * inner;
        const auto advance = [&](MapOp by) {
          for (int64_t i = 0; i < inner; ++i) {
            to[i] = static_cast<T>(totals[i] = scan_step<Total>(by, totals[i], from[i]));
          }
        };
        // Sums are the usual case, and get a loop without branches.
        step == MapOp::add ? advance(MapOp::add) : advance(step);
      }
    });
  });
}

}  // namespace tessera::detail::cpu
