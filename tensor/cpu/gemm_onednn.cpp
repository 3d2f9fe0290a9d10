#include <omp.h>
#include <oneapi/dnnl/dnnl.h>

#include "tessera/tensor/cpu/matrix.h"

namespace tessera::detail::cpu {

bool prefers_onednn() {
#if defined(__AVX2__) && defined(__FMA__) && !defined(__AVX512F__)
  // With AVX2, it reads narrow operands in place, where rows a power of two apart cost a third of
  // its speed. Both products of a backward pass have them. The processor may have more than the
  // kernels were built for, though.
  static const dnnl_cpu_isa_t widest = dnnl_get_effective_cpu_isa();
  return widest != dnnl_cpu_isa_avx2 && widest != dnnl_cpu_isa_avx2_vnni;
#else
  return true;
#endif
}

bool multiply_with_onednn(const Product<float>& p, int threads) {
  // oneDNN sizes its team from the calling thread's setting, and every rank has a thread.
  const int before = omp_get_max_threads();
  omp_set_num_threads(threads);
  const dnnl_status_t status = dnnl_sgemm(
      p.a.transposed ? 'T' : 'N', p.b.transposed ? 'T' : 'N', p.m, p.n, p.k, p.alpha, p.a.data,
      p.a.leading, p.b.data, p.b.leading, p.accumulate ? 1.0F : 0.0F, p.c, p.c_leading);
  omp_set_num_threads(before);
  return status == dnnl_success;
}

}  // namespace tessera::detail::cpu
