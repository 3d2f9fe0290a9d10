#include "tessera/tensor/cpu/parallel.h"

#include <omp.h>

#include "tessera/base/rank_context.h"

namespace tessera::detail::cpu {

int threads_for(int64_t work) {
  constexpr int64_t kWorkPerThread = int64_t{1} << 16;
  if (work < 2 * kWorkPerThread || omp_in_parallel()) return 1;
  return static_cast<int>(std::min<int64_t>(RankContext::current().threads, work / kWorkPerThread));
}

void run_on_threads(int threads, void (*task)(const void*, int), const void* body) {
#pragma omp parallel for num_threads(threads) schedule(static, 1)
  for (int t = 0; t < threads; ++t) task(body, t);
}

}  // namespace tessera::detail::cpu
