#include "tessera/base/detail/format.h"
#include "tessera/tensor/cuda/cuda_kernels.h"

namespace tessera::detail::cuda {

void CudaKernels::fft(const Tensor& /*x*/, bool /*inverse*/, double /*scale*/,
                      const Tensor& /*out*/) const {
  fail(
      "fft: this build of Tessera has no cuFFT; install it beside the CUDA Toolkit, and build "
      "again");
}

}  // namespace tessera::detail::cuda
