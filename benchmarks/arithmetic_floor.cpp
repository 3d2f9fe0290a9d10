// Apart from the other floors, since it is compiled for the kernels' vectors.

#include "tessera/tensor/cpu/vector.h"

#include "benchmarks/workloads.h"

namespace tessera::benchmarks {

Result multiply_adds(const Bench& bench) {
  using detail::cpu::Floats;
  // Enough independent sums to hide the latency, and few enough to stay in registers.
  constexpr int kSums = 12;
  constexpr int64_t kSteps = 20'000'000;
  const auto pass = [] {
    Floats sums[kSums] = {};
    Floats factor = {};
    asm volatile("" : : "r"(sums), "r"(&factor) : "memory");
    const Floats fixed = factor;
    for (int64_t step = 0; step < kSteps; ++step) {
#pragma GCC unroll 12
      for (Floats& sum : sums) sum = sum * fixed + fixed;
    }
    asm volatile("" : : "r"(sums) : "memory");
  };
  return {bench.median_seconds(pass),
          2.0 * detail::cpu::kLanes<float> * kSums * kSteps * bench.world.size()};
}

}  // namespace tessera::benchmarks
