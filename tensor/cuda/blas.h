#pragma once

#include "tessera/tensor/cuda/gpu.h"
#include "tessera/tensor/detail/kernels.h"

struct cublasContext;

namespace tessera::detail::cuda {

/// Loads cuBLAS, which needs no GPU, or throws.
void load_cublas();

/// A rank's cuBLAS handle, on the rank's stream.
class Blas {
 public:
  explicit Blas(Gpu& gpu);
  Blas(const Blas&) = delete;
  Blas& operator=(const Blas&) = delete;
  ~Blas();

  /// out = alpha * a b + beta * out, for [batch, m, k] and [batch, k, n] of one floating type, with
  /// any strides and no extent of zero. `out` has that type or its compute type, and dense rows.
  void multiply(const Tensor& a, const Tensor& b, const Tensor& out, double alpha,
                double beta) const;
  /// `Kernels::grouped_gemm` in one call. False, with nothing done, where cuBLAS has no such call:
  /// before CUDA 12.5, for mixed dtypes, and for matrices that tensor cores would find misaligned.
  bool multiply_group(std::span<const MatrixProduct> products, bool adds) const;

 private:
  /// The same for a batch that cuBLAS takes in one call.
  void multiply_at_once(const Tensor& a, const Tensor& b, const Tensor& out, double alpha,
                        double beta) const;

  cublasContext* handle_ = nullptr;
};

}  // namespace tessera::detail::cuda
