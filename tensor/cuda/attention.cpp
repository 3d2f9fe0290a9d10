// Chooses between the fused kernels and the tiles on cuBLAS.

#include "tessera/tensor/cuda/attention.h"

#include <cmath>
#include <cstdio>
#include <map>
#include <numeric>

#include "tessera/base/detail/format.h"
#include "tessera/base/detail/settings.h"
#include "tessera/tensor/cuda/cuda_kernels.h"
#include "tessera/tensor/cuda/fused_attention.h"
#include "tessera/tensor/cuda/gpu.h"
#include "tessera/tensor/cuda/tiled_attention.h"

namespace tessera::detail::cuda {
namespace {

Tensor wide_zeros(const Shape& shape, DType dtype) {
  return Tensor::zeros(shape, compute_type(dtype), Device::cuda);
}

/// What the fused kernels are tried on. `alone` has documents and dropout, as in training, and
/// `in_parts` has enough keys to be shared out. `changed` is that with all changes of scores.
enum class Trial : uint8_t { alone, in_parts, changed };

/// The result, its log-sum-exp and the gradients, as float32 on the host. The problem has several
/// tiles each way, some seen wholly, some in part and some not at all.
std::vector<Tensor> trial_results(DType dtype, int64_t depth, Trial trial, bool fused) {
  const bool alone = trial == Trial::alone;
  const int64_t keys = alone ? 330 : 300;
  const int64_t queries = alone ? 70 : 9;
  uint64_t draws = 0;
  const auto drawn_as = [&](const Shape& shape) {
    Tensor x = Tensor::empty(shape, dtype, Device::cuda);
    cuda_kernels().random({Distribution::Kind::uniform, -2, 2}, {0, draws++}, shape,
                          select_all(shape), x);
    return x;
  };
  const auto drawn = [&](int64_t heads, int64_t length) {
    return drawn_as({1, heads, length, depth});
  };
  std::vector<int64_t> positions(keys);
  std::iota(positions.begin(), positions.end(), 0);
  const std::span<const int64_t> indices = positions;
  AttentionProblem problem{drawn(2, queries), drawn(1, keys),
                           drawn(1, keys),    indices.last(queries),
                           indices,           1 / std::sqrt(static_cast<double>(depth)),
                           {true, 0, keys},   {},
                           alone && fused};
  if (alone) {
    std::vector<int64_t> documents(keys);
    std::fill(documents.begin() + 128, documents.end(), 1);
    problem.mask.gpu_documents = Tensor::from(documents, {1, keys}).to(Device::cuda);
    problem.dropout = {0.1, {}, 2, queries, indices.first(1), indices.first(2)};
  }
  const auto zeros_like = [&](const Tensor& x) {
    return Tensor::zeros(x.shape(), problem.alone ? dtype : DType::float32, Device::cuda);
  };
  const Tensor grad = drawn(2, queries);
  std::vector<Tensor> r = {zeros_like(grad),
                           Tensor::full({1, 2, queries}, -INFINITY, DType::float32, Device::cuda),
                           zeros_like(problem.q), zeros_like(problem.k), zeros_like(problem.v)};
  if (trial == Trial::changed) {
    const Tensor bias = drawn_as({1, 2, queries, keys});
    problem.changes = {.softcap = 3,
                       .bias = bias,
                       .slopes = Tensor::from<float>({0.01F, 0.1F}).to(Device::cuda),
                       // The halves from -1 to 1 become zero, and so are hidden.
                       .mask = drawn_as({1, 1, queries, keys}).to(DType::int32).to(DType::boolean),
                       .grad_bias = r.emplace_back(zeros_like(bias))};
  }
  fused ? attend_fused(problem, r[0], r[1]) : attend_in_tiles(problem, {}, r[0], r[1]);
  fused ? attend_fused_backward(problem, r[0], r[1], grad, r[2], r[3], r[4])
        : attend_in_tiles_backward(problem, {}, r[0], r[1], grad, r[2], r[3], r[4]);
  for (Tensor& x : r) x = x.to(Device::cpu).to(DType::float32);
  return r;
}

/// Throws unless the fused kernels agree with the tiles, up to the rounding of bfloat16.
void check_fused_kernels(DType dtype, int depth, Trial trial) {
  constexpr const char* kNames[] = {"result",        "log-sum-exp",   "gradient of q",
                                    "gradient of k", "gradient of v", "gradient of the bias"};
  const std::vector<Tensor> wanted = trial_results(dtype, depth, trial, false);
  const std::vector<Tensor> found = trial_results(dtype, depth, trial, true);
  for (size_t i = 0; i < wanted.size(); ++i) {
    for (int64_t at = 0; at < wanted[i].numel(); ++at) {
      const float ours = found[i].data<float>()[at];
      const float theirs = wanted[i].data<float>()[at];
      if (!(std::abs(ours - theirs) <= 0.05F + 0.02F * std::abs(theirs)))
        fail("its {} has {} in place of {}", kNames[i], ours, theirs);
    }
  }
}

/// The verdict is about the GPU and not the rank, so simulated ranks share it.
bool fused_kernels_work(DType dtype, int depth, Trial trial) {
  static std::mutex mutex;
  static std::map<std::tuple<int, DType, int, Trial>, bool> verdicts;
  Gpu& gpu = Gpu::current();
  const std::lock_guard lock(mutex);
  const std::tuple key(gpu.index(), dtype, depth, trial);
  if (const auto known = verdicts.find(key); known != verdicts.end()) return known->second;
  // The program's own errors must not be taken for the kernel's.
  gpu.synchronize();
  try {
    check_fused_kernels(dtype, depth, trial);
    return verdicts[key] = true;
  } catch (const Error& error) {
    std::fputs(text("tessera: warning: fused attention for {} at depth {} fails its check on GPU "
                    "{}, so the slower "
                    "tiles are used: {}; TESSERA_FUSED_ATTENTION=0 goes there at once\n",
                    dtype, depth, gpu.index(), error.what())
                   .c_str(),
               stderr);
    return verdicts[key] = false;
  }
}

bool runs_fused(const AttentionProblem& problem) {
  struct Setting {
    bool allows = switch_setting("TESSERA_FUSED_ATTENTION").value_or(true);
  };
  const auto passes = [&](Trial trial) {
    return fused_kernels_work(problem.q.dtype(), compiled_depth(problem), trial);
  };
  const bool fused = RankContext::current().state<Setting>().allows &&
                     fits_fused_attention(problem) && passes(Trial::alone) &&
                     passes(Trial::in_parts) && (!problem.changes.any() || passes(Trial::changed));
  ++(fused ? attention_calls().fused : attention_calls().tiled);
  return fused;
}

}  // namespace

AttentionCalls& attention_calls() { return RankContext::current().state<AttentionCalls>(); }

void CudaKernels::attention(const AttentionProblem& problem, const Tensor& out,
                            const Tensor& lse) const {
  if (problem.key_positions.empty()) return;
  if (runs_fused(problem)) return attend_fused(problem, out, lse);
  if (!problem.alone) return attend_in_tiles(problem, {}, out, lse);
  const Tensor sums = wide_zeros(out.shape(), out.dtype());
  fill(-INFINITY, lse);
  attend_in_tiles(problem, {}, sums, lse);
  copy(sums, out);
}

void CudaKernels::attention_backward(const AttentionProblem& problem, const Tensor& out,
                                     const Tensor& lse, const Tensor& grad, const Tensor& grad_q,
                                     const Tensor& grad_k, const Tensor& grad_v) const {
  if (problem.key_positions.empty()) return;
  if (runs_fused(problem))
    return attend_fused_backward(problem, out, lse, grad, grad_q, grad_k, grad_v);
  if (!problem.alone)
    return attend_in_tiles_backward(problem, {}, out, lse, grad, grad_q, grad_k, grad_v);
  std::vector<Tensor> sums;
  for (const Tensor& x : {grad_q, grad_k, grad_v}) sums.push_back(wide_zeros(x.shape(), x.dtype()));
  attend_in_tiles_backward(problem, {}, out, lse, grad, sums[0], sums[1], sums[2]);
  copy(sums[0], grad_q);
  copy(sums[1], grad_k);
  copy(sums[2], grad_v);
}

}  // namespace tessera::detail::cuda
