#pragma once

// Convolutions of float32 on the CPU that copy no windows.

#include "tessera/tensor/detail/local_correlation.h"

namespace tessera::detail::cpu {

/// Whether the next two can take the problem, and are the quickest way.
bool suits_row_kernels(const local::Correlation& how, const Tensor& x, const Tensor& w,
                       const Tensor& y);
void correlate_along_rows(const local::Correlation& how, const Tensor& x, const Tensor& w,
                          const Tensor& y);
void add_weight_gradient_along_rows(const local::Correlation& how, const Tensor& x,
                                    const Tensor& grad_y, const Tensor& total);

// The others are oneDNN's. Each gives false if it has no fast kernel for the problem.

bool has_direct_correlation();
bool correlate_directly(const local::Correlation& how, const Tensor& x, const Tensor& w,
                        const Tensor& y);
bool correlate_for_weights_directly(const local::Correlation& how, const Tensor& x,
                                    const Tensor& grad_y, const Tensor& grad_w);

}  // namespace tessera::detail::cpu
