#include "tessera/tensor/cpu/correlate.h"

namespace tessera::detail::cpu {

bool has_direct_correlation() { return false; }

bool correlate_directly(const local::Correlation& /*how*/, const Tensor& /*x*/, const Tensor& /*w*/,
                        const Tensor& /*y*/) {
  return false;
}

bool correlate_for_weights_directly(const local::Correlation& /*how*/, const Tensor& /*x*/,
                                    const Tensor& /*grad_y*/, const Tensor& /*grad_w*/) {
  return false;
}

}  // namespace tessera::detail::cpu
