#include "tessera/tensor/detail/local_correlation.h"

#include "tessera/tensor/cpu/correlate.h"
#include "tessera/tensor/detail/local_ops.h"

namespace tessera::detail::local {
namespace {

/// From [n, g, c, spatial...] to [g, c, n, spatial...].
Tensor with_batch_inside(const Tensor& x) { return x.transpose(0, 1).transpose(1, 2); }

/// [g, c * taps, n * positions]: a column for each window of `x`.
Tensor window_columns(const Correlation& how, const Tensor& x, const Shape& w, const Shape& y) {
  const Shape& steps = x.strides();
  Shape shape = {x.size(1), x.size(2)};
  Shape strides = {steps[1], steps[2]};
  for (int dim = 3; dim < x.ndim(); ++dim) {
    shape.push_back(w[dim]);
    strides.push_back(steps[dim] * how.dilation[dim - 3]);
  }
  const int64_t rows = numel(shape) / x.size(1);
  shape.push_back(x.size(0));
  strides.push_back(steps[0]);
  for (int dim = 3; dim < x.ndim(); ++dim) {
    shape.push_back(y[dim]);
    strides.push_back(steps[dim] * how.stride[dim - 3]);
  }
  return strided_view(x, shape, strides).contiguous().reshape({x.size(1), rows, -1});
}

/// What the kernels that copy no windows take.
bool is_float32_on_cpu(DType compute, Device device) {
  return device == Device::cpu && compute == DType::float32;
}

}  // namespace

bool copies_windows(DType compute, Device device) {
  return !is_float32_on_cpu(compute, device) || !cpu::has_direct_correlation();
}

void correlate(const Correlation& how, const Tensor& x, const Tensor& w, const Tensor& y) {
  const Tensor source = x.to(w.dtype());
  if (is_float32_on_cpu(w.dtype(), y.device())) {
    const Tensor wide = y.dtype() == w.dtype() ? y : Tensor::empty(y.shape(), w.dtype());
    const bool along_rows = cpu::suits_row_kernels(how, source, w, wide);
    if (along_rows) cpu::correlate_along_rows(how, source, w, wide);
    if (along_rows || cpu::correlate_directly(how, source, w, wide))
      return y.dtype() == w.dtype() ? void() : copy_into(y, wide);
  }
  const Tensor product = batched_matmul(w.reshape({w.size(0), w.size(1), -1}),
                                        window_columns(how, source, w.shape(), y.shape()));
  const Tensor target = with_batch_inside(y);
  copy_into(target, product.reshape(target.shape()));
}

void add_weight_gradient(const Correlation& how, const Tensor& x, const Tensor& grad_y,
                         const Tensor& total) {
  const Tensor source = x.to(total.dtype());
  const Tensor grad = grad_y.to(total.dtype());
  if (is_float32_on_cpu(total.dtype(), total.device()) &&
      cpu::suits_row_kernels(how, source, total, grad))
    return cpu::add_weight_gradient_along_rows(how, source, grad, total);
  if (!copies_windows(total.dtype(), total.device())) {
    const Tensor term = Tensor::empty(total.shape(), total.dtype());
    if (cpu::correlate_for_weights_directly(how, source, grad, term)) return add_into(total, term);
  }
  const Shape matrices = {total.size(0), total.size(1), -1};
  if (const Kernels* run = kernels(total)) {
    run->gemm(with_batch_inside(grad).reshape(matrices),
              window_columns(how, source, total.shape(), grad.shape()).transpose(1, 2), true,
              total.reshape(matrices));
  }
}

}  // namespace tessera::detail::local
