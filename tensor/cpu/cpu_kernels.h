#pragma once

#include "tessera/tensor/detail/fused_kernels.h"
#include "tessera/tensor/detail/kernels.h"
#include "tessera/tensor/detail/with_type.h"

namespace tessera::detail::cpu {

/// Each member is defined in the file of its name or family.
class CpuKernels final : public Kernels, public FusedKernels {
 public:
  void copy(const Tensor& from, const Tensor& out) const override;
  void fill(Scalar value, const Tensor& out) const override;
  void pack(const Region& from, int64_t first, int64_t count, std::byte* out) const override;
  void unpack(const std::byte* from, const Region& out, int64_t first,
              int64_t count) const override;
  void map(MapOp op, DType compute, std::span<const Tensor* const> inputs,
           const Tensor& out) const override;
  void combine(ReduceOp op, DType dtype, std::span<const std::byte* const> terms, int64_t count,
               std::byte* out) const override;
  void reduce(ReduceOp op, Scalar identity, const Tensor& x, const Tensor& out) const override;
  void scan(MapOp step, const Tensor& x, const Tensor& out) const override;
  void sort(const Tensor& x, bool descending, const Tensor& out) const override;
  void search(const Tensor& sorted, const Tensor& values, SearchOrder order,
              const Tensor& out) const override;
  void locate(std::string_view op, const Tensor& indices, const Runs& held, int64_t extent,
              const Tensor& out) const override;
  void gather(const Tensor& x, const Tensor& positions, const Tensor& out) const override;
  void scatter(const Tensor& source, const Tensor& positions, std::optional<ReduceOp> op,
               const Tensor& out) const override;
  void reduce_bags(const Bags& bags, const Tensor& out) const override;
  void gemm(const Tensor& a, const Tensor& b, bool adds, const Tensor& out) const override;
  void fft(const Tensor& x, bool inverse, double scale, const Tensor& out) const override;
  void random(const Distribution& distribution, GeneratorState state, const Shape& global_shape,
              const Selection& held, const Tensor& out) const override;
  const FusedKernels& fused() const override { return *this; }

  void norm(const NormProblem& problem, const Tensor& bias, const Tensor& out) const override;
  void norm_backward(const NormProblem& problem, const Tensor& grad, const Tensor& grad_x,
                     const Tensor& grad_weight) const override;
  void softmax(const Tensor& x, bool logarithm, const Tensor& out) const override;
  void softmax_backward(const Tensor& y, const Tensor& grad, bool logarithm,
                        const Tensor& out) const override;
  void sum_exponentials(const Tensor& x, const Tensor& shift, const Tensor& out) const override;
  void cross_entropy_backward(const CrossEntropyGradient& problem,
                              const Tensor& out) const override;
  void rotate(const Tensor& x, const Tensor& cosines, const Tensor& sines, bool backwards,
              const Tensor& out) const override;
  void quantized_product(const Tensor& x, const QuantizedRows& rows,
                         const Tensor& out) const override;
  void dequantize(const QuantizedRows& rows, const Tensor& out) const override;
  void attention(const AttentionProblem& problem, const Tensor& out,
                 const Tensor& lse) const override;
  void attention_backward(const AttentionProblem& problem, const Tensor& out, const Tensor& lse,
                          const Tensor& grad, const Tensor& grad_q, const Tensor& grad_k,
                          const Tensor& grad_v) const override;
  void adamw(const AdamWStep& step, std::span<const Update> updates) const override;
  void sgd(const SgdStep& step, std::span<const Update> updates) const override;
};

}  // namespace tessera::detail::cpu
