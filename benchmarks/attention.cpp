#include "tessera/tessera.h"

#include "benchmarks/workloads.h"

namespace tessera::benchmarks {
namespace {

auto causal_attention(int64_t heads, int64_t length, bool changes_scores = false) {
  return [=](const Bench& bench) -> Result {
    constexpr int64_t kDepth = 64;
    const DeviceMesh mesh = bench.mesh({{"cp", -1}});
    const auto operand = [&] {
      return randn({1, heads, length, kDepth}, mesh, {Shard(2, Split::zigzag())}).requires_grad();
    };
    const DTensor q = operand();
    const DTensor k = operand();
    const DTensor v = operand();
    AttentionOptions options{.causal = true};
    if (changes_scores) {
      options.alibi_slopes = full({heads}, 0.001, mesh);
      options.softcap = 30;
    }
    const auto step = [&] { backward(sum(attention(q, k, v, options))); };
    // Two products forward and five backward, on half of the scores.
    return {bench.median_seconds(step, 1, 3),
            static_cast<double>(7 * heads * length * length * kDepth)};
  };
}

/// At a GPU's size: 32 heads x 8,192 x 128 in bfloat16.
auto large_attention(bool with_backward) {
  return [=](const Bench& bench) -> Result {
    const Shape shape = {1, 32, 8192, 128};
    const DeviceMesh mesh = bench.mesh({{"cp", -1}});
    const auto operand = [&] {
      return randn(shape, mesh, {Shard(2, Split::zigzag())}, {.dtype = DType::bfloat16});
    };
    const std::vector<DTensor> qkv = {operand().requires_grad(with_backward),
                                      operand().requires_grad(with_backward),
                                      operand().requires_grad(with_backward)};
    const auto step = [&] {
      const DTensor y = attention(qkv[0], qkv[1], qkv[2], {.causal = true});
      if (with_backward) grad(sum(y), qkv);
    };
    return {bench.median_seconds(step, 10),
            static_cast<double>((with_backward ? 7 : 2) * numel(shape) * shape[2])};
  };
}

}  // namespace

Workloads attention_workloads() {
  return {{"attention", causal_attention(8, 4096)},
          {"attention_4095", causal_attention(8, 4095)},
          {"attention_9_heads", causal_attention(9, 4096)},
          {"attention_1_head", causal_attention(1, 2048)},
          {"attention_1_head_10x", causal_attention(1, 20480)},
          {"attention_alibi", causal_attention(1, 2048, true)},
          {"attention_alibi_10x", causal_attention(1, 20480, true)},
          {"gpu_attention_forward", large_attention(false)},
          {"gpu_attention", large_attention(true)}};
}

}  // namespace tessera::benchmarks
