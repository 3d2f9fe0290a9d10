#include "tessera/tensor/cuda/blas.h"
#include "tessera/tensor/cuda/launch.cuh"

namespace tessera::detail::cuda {
namespace {

struct IntegerProduct {
  const uint64_t* a;
  const uint64_t* b;
  uint64_t* out;
  int64_t count;
  int64_t m;
  int64_t n;
  int64_t k;
  bool adds;
};

/// cuBLAS has no products of int64.
__global__ void integer_product_kernel(const __grid_constant__ IntegerProduct p) {
  for_each_item(p.count, [&](int64_t element) {
    const int64_t row = element / p.n;
    const uint64_t* column = p.b + row / p.m * p.k * p.n + element % p.n;
    uint64_t sum = p.adds ? p.out[element] : 0;
    for (int64_t i = 0; i < p.k; ++i) sum += p.a[row * p.k + i] * column[i * p.n];
    p.out[element] = sum;
  });
}

}  // namespace

void CudaKernels::gemm(const Tensor& a, const Tensor& b, bool adds, const Tensor& out) const {
  // From a few rows of halves on, the tensor cores are quicker. They take no float32 with halves.
  const int64_t few = is_half(a.dtype()) ? 2 : kFewRows;
  if (is_half(b.dtype()) && a.size(0) == 1 && a.size(1) <= few)
    return multiply_few_rows(a, b, adds, out);
  if (is_floating(out.dtype())) {
    const DType dtype = promote_types(a.dtype(), b.dtype());
    return Gpu::current().blas().multiply(a.to(dtype), b.to(dtype), out, 1, adds ? 1 : 0);
  }
  const Tensor left = a.contiguous();
  const Tensor right = b.contiguous();
  launch(integer_product_kernel, thread_each(out.numel()),
         {on_gpu<uint64_t>(left), on_gpu<uint64_t>(right), on_gpu<uint64_t>(out), out.numel(),
          a.shape()[1], b.shape()[2], a.shape()[2], adds});
}

void CudaKernels::grouped_gemm(std::span<const MatrixProduct> products, bool adds) const {
  if (products.size() > 1 && Gpu::current().blas().multiply_group(products, adds)) return;
  Kernels::grouped_gemm(products, adds);
}

}  // namespace tessera::detail::cuda
