#include "tessera/nn/mixed_precision.h"

#include "tessera/base/detail/format.h"
#include "tessera/nn/detail/parameter_state.h"

namespace tessera::nn {

void mixed_precision(const Module& module, DType dtype) {
  if (!is_floating(dtype))
    detail::fail("mixed_precision: it needs a floating dtype, not {}", dtype);
  for (const NamedParameter& named : module.named_parameters()) {
    detail::ParameterState::of(named.parameter)->compute_dtype = dtype;
  }
}

}  // namespace tessera::nn
