#pragma once

// oneDNN's convolutions of float32. Each gives false if it has no fast one for the problem.

#include "tessera/tensor/detail/local_correlation.h"

namespace tessera::detail::cpu {

bool has_direct_correlation();
bool correlate_directly(const local::Correlation& how, const Tensor& x, const Tensor& w,
                        const Tensor& y);
bool correlate_for_weights_directly(const local::Correlation& how, const Tensor& x,
                                    const Tensor& grad_y, const Tensor& grad_w);

}  // namespace tessera::detail::cpu
