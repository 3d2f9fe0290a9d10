// tessera-ring-memory: the most memory that a simulated rank takes in causal ring attention.

#include <cstdio>

#include "tessera/tessera.h"

using namespace tessera;

int main() {
  constexpr int64_t kDepth = 64;
  std::printf("tokens  ranks  q shard, MiB  forward  with backward  (peaks, in q shards)\n");
  for (const int64_t tokens : {8192, 32768}) {
    for (const int ranks : {2, 8}) {
      const auto measure = [&](World& world) {
        const DeviceMesh mesh(world, {ranks});
        const auto operand = [&] {
          return randn({1, 1, tokens, kDepth}, mesh, {Shard(2, Split::zigzag())}).requires_grad();
        };
        const DTensor loss = sum(attention(operand(), operand(), operand(),
                                           {.causal = true, .method = AttentionMethod::ring}));
        const int64_t forward = memory_stats().peak_bytes;
        backward(loss);
        return std::pair(forward, memory_stats().peak_bytes);
      };
      std::pair<int64_t, int64_t> most = {0, 0};
      for (const auto& [forward, both] :
           simulate(ranks, measure, {.schedule = Schedule::parallel})) {
        most = {std::max(most.first, forward), std::max(most.second, both)};
      }
      const double shard = static_cast<double>(tokens * kDepth * item_size(DType::float32)) / ranks;
      std::printf("%6d  %5d  %12.2f  %7.1f  %13.1f\n", static_cast<int>(tokens), ranks,
                  shard / (1 << 20), static_cast<double>(most.first) / shard,
                  static_cast<double>(most.second) / shard);
    }
  }
}
