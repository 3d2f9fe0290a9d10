#include "tessera/tessera.h"

#include "benchmarks/workloads.h"

namespace tessera::benchmarks {

double causal_attention(World& world) {
  const DeviceMesh mesh(world, {{"cp", -1}});
  const auto operand = [&] {
    return randn({1, 8, 4096, 64}, mesh, {Shard(2, Split::zigzag())}).requires_grad();
  };
  const DTensor q = operand();
  const DTensor k = operand();
  const DTensor v = operand();
  return median_seconds(
      world, [&] { backward(sum(attention(q, k, v, {.causal = true}))); }, 1, 3);
}

}  // namespace tessera::benchmarks
