#include "tessera/tensor/cuda/fused_attention.h"

#include <algorithm>
#include <utility>

#include "tessera/tensor/cuda/alignment.h"
#include "tessera/tensor/cuda/gpu.h"
#include "tessera/tensor/detail/attention_reach.h"

namespace tessera::detail::cuda {
namespace {

/// The kernels count the rows and keys of all pairs in 32 bits.
constexpr int64_t kMostRows = int64_t{1} << 30;
/// A head that is shorter has a stride that `HeadRows` can hold, at any depth.
constexpr int64_t kMostInHead = int64_t{1} << 25;
/// Twice the multiprocessors of an H100. It is fixed, so that results do not depend on how many of
/// them a GPU has.
constexpr int64_t kEnoughBlocks = 264;

int64_t rows_of(const AttentionProblem& problem) {
  return problem.q.size(2) * (problem.q.size(1) / problem.k.size(1));
}

int64_t stride_in_chunks(const Tensor& x, int dim) {
  return x.size(dim) == 1 ? 0 : x.strides()[dim] * item_size(x.dtype()) / 16;
}

bool has_aligned_rows(const Tensor& x) {
  return x.size(3) % kPackWidth == 0 && x.strides()[3] == 1 && has_aligned_packs(x) &&
         std::in_range<int>(stride_in_chunks(x, 1)) && std::in_range<int>(stride_in_chunks(x, 2));
}

/// `x`, or else a copy whose rows are padded with zeros.
Tensor with_aligned_rows(const Tensor& x) {
  if (has_aligned_rows(x)) return x;
  Shape shape = x.shape();
  shape[3] = round_up(shape[3], 8);
  Tensor padded = Tensor::zeros(shape, x.dtype(), Device::cuda);
  cuda_kernels().copy(x, padded.narrow(3, 0, x.size(3)));
  return padded;
}

void copy_back(const Tensor& aligned, const Tensor& x) {
  if (aligned.bytes() != x.bytes()) cuda_kernels().copy(aligned.narrow(3, 0, x.size(3)), x);
}

/// `keep` must live until the kernels are queued.
FusedOperands operands_of(const AttentionProblem& problem, std::vector<Tensor>& keep) {
  const auto rows = [&](const Tensor& x) {
    return HeadRows(keep.emplace_back(with_aligned_rows(x)));
  };
  return {gpu_mask(problem, keep),
          rows(problem.q),
          rows(problem.k),
          rows(problem.v),
          static_cast<int>(problem.q.size(0)),
          static_cast<int>(rows_of(problem)),
          Divisor(problem.q.size(1) / problem.k.size(1)),
          static_cast<float>(problem.scale),
          problem.changes.any() ? 1 : static_cast<float>(problem.scale)};
}

}  // namespace

HeadRows::HeadRows(const Tensor& x)
    : data(on_gpu(x)),
      batch_stride(stride_in_chunks(x, 0)),
      head_stride(static_cast<int>(stride_in_chunks(x, 1))),
      row_stride(static_cast<int>(stride_in_chunks(x, 2))),
      depth(static_cast<int>(x.size(3))),
      is_wide(x.dtype() == DType::float32) {}

bool fits_fused_attention(const AttentionProblem& problem) {
  const DType dtype = problem.q.dtype();
  const Tensor& grad_bias = problem.changes.grad_bias;
  if (grad_bias.defined() &&
      (grad_bias.size(1) < problem.q.size(1) || grad_bias.size(2) < problem.q.size(2) ||
       grad_bias.size(3) < problem.k.size(2))) {
    return false;
  }
  return is_half(dtype) && problem.k.dtype() == dtype && problem.v.dtype() == dtype &&
         problem.q.numel() > 0 && problem.v.numel() > 0 &&
         std::max(problem.q.size(3), problem.v.size(3)) <= 256 &&
         std::max(problem.q.size(2), problem.k.size(2)) < kMostInHead &&
         std::max(rows_of(problem), problem.k.size(2)) * problem.k.size(0) * problem.k.size(1) <
             kMostRows;
}

int compiled_depth(const AttentionProblem& problem) {
  const int64_t depth = std::max(problem.q.size(3), problem.v.size(3));
  return depth <= 64 ? 64 : depth <= 128 ? 128 : 256;
}

void attend_fused(const AttentionProblem& problem, const Tensor& out, const Tensor& lse) {
  const RowReach any_row(problem, 0);
  const int64_t first_key = any_row.reach(0).begin / kSummarizedKeys * kSummarizedKeys;
  const int64_t keys = std::max<int64_t>(any_row.reach(problem.q.size(2) - 1).end - first_key, 1);
  const ForwardTileSize tile = forward_tile_size(compiled_depth(problem));
  const int64_t blocks =
      problem.k.size(0) * problem.k.size(1) * ceil_div(rows_of(problem), tile.rows);
  // A part must be worth its results, which grow with the rows.
  const int64_t fewest_keys = rows_of(problem) > 64 ? 384 : 192;
  const int64_t share = ceil_div(keys, std::max<int64_t>(kEnoughBlocks / blocks, 1));
  const int64_t keys_in_part = round_up(std::max(share, fewest_keys), tile.keys);
  const int64_t parts = ceil_div(keys, keys_in_part);

  const bool merges = parts > 1 || !problem.alone;
  const Shape rows = {parts * out.size(0), out.size(1), out.size(2)};
  const Tensor outs = merges ? Tensor::empty({rows[0], rows[1], rows[2], round_up(out.size(3), 8)},
                                             DType::float32, Device::cuda)
                             : with_aligned_rows(out);
  const Tensor lses = merges ? Tensor::empty(rows, DType::float32, Device::cuda) : lse;
  std::vector<Tensor> keep;
  launch_fused(
      FusedForward{operands_of(problem, keep), static_cast<int>(parts), static_cast<int>(first_key),
                   static_cast<int>(keys_in_part), HeadRows(outs), on_gpu<float>(lses)},
      problem.q.dtype(), compiled_depth(problem));
  merges ? merge_parts(outs, lses, problem.alone, out, lse) : copy_back(outs, out);
}

void attend_fused_backward(const AttentionProblem& problem, const Tensor& out, const Tensor& lse,
                           const Tensor& grad, const Tensor& grad_q, const Tensor& grad_k,
                           const Tensor& grad_v) {
  const DType dtype = problem.q.dtype();
  const Tensor aligned[] = {with_aligned_rows(out.to(dtype)), with_aligned_rows(grad.to(dtype)),
                            with_aligned_rows(grad_q), with_aligned_rows(grad_k),
                            with_aligned_rows(grad_v)};
  const Tensor dense_lse = lse.contiguous();
  const Tensor statistics = Tensor::empty(
      {problem.k.size(0) * problem.k.size(1), round_up(rows_of(problem), kStatisticsUnit), 2},
      DType::float32, Device::cuda);
  std::vector<Tensor> keep;
  launch_fused(
      FusedBackward{operands_of(problem, keep), HeadRows(aligned[0]), on_gpu<float>(dense_lse),
                    HeadRows(aligned[1]), on_gpu<RowStatistic>(statistics), HeadRows(aligned[2]),
                    HeadRows(aligned[3]), HeadRows(aligned[4]), !problem.alone},
      dtype, compiled_depth(problem));
  copy_back(aligned[2], grad_q);
  copy_back(aligned[3], grad_k);
  copy_back(aligned[4], grad_v);
}

}  // namespace tessera::detail::cuda
