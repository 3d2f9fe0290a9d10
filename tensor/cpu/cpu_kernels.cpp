#include "tessera/tensor/cpu/cpu_kernels.h"

namespace tessera::detail {

const Kernels& cpu_kernels() {
  static const cpu::CpuKernels kernels;
  return kernels;
}

}  // namespace tessera::detail
