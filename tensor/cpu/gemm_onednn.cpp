#include <omp.h>
#include <oneapi/dnnl/dnnl.h>

#include "tessera/tensor/cpu/matrix.h"

namespace tessera::detail::cpu {

void multiply_large(const Product<float>& p, int threads) {
  // oneDNN sizes its team from the calling thread's setting, and every rank has a thread.
  const int before = omp_get_max_threads();
  omp_set_num_threads(threads);
  const dnnl_status_t status = dnnl_sgemm(
      p.a.transposed ? 'T' : 'N', p.b.transposed ? 'T' : 'N', p.m, p.n, p.k, p.alpha, p.a.data,
      p.a.leading, p.b.data, p.b.leading, p.accumulate ? 1.0F : 0.0F, p.c, p.c_leading);
  omp_set_num_threads(before);
  // It declines on processors that it has no kernel for.
  if (status != dnnl_success) multiply_with_eigen(p);
}

}  // namespace tessera::detail::cpu
