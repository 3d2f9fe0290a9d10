// Both passes of a mixture of experts, with the experts and the tokens cut.

#include "tessera/tessera.h"

#include "benchmarks/workloads.h"

namespace tessera::benchmarks {
namespace {

auto mixture_passes(int64_t experts, int64_t tokens) {
  return [=](const Bench& bench) -> Result {
    constexpr int64_t kWidth = 512;
    constexpr int64_t kHidden = 704;
    const DeviceMesh mesh = bench.mesh({{"ep", -1}});
    const moe::Mixture layer(kWidth, kHidden, experts, {.top_k = 2, .normalize = false});
    nn::parallelize(layer, mesh, {{"", nn::ExpertParallel{}}});
    manual_seed(0);
    nn::initialize(layer, mesh);
    const DTensor x = randn({tokens, kWidth}, mesh, {Shard(0)}).requires_grad();
    const auto passes = [&] {
      const DTensor loss = sum(layer(x));
      backward(loss);
      loss.item<double>();
    };
    return {bench.median_seconds(passes, 1, 3),
            static_cast<double>(6 * tokens * kWidth * (2 * 3 * kHidden + experts))};
  };
}

}  // namespace

Workloads expert_workloads() {
  return {{"experts", mixture_passes(16, 4096)},
          {"experts_10x", mixture_passes(16, 40960)},
          {"experts_16", mixture_passes(16, 32768)},
          {"experts_256", mixture_passes(256, 32768)}};
}

}  // namespace tessera::benchmarks
