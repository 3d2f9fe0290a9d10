#include <chrono>

#include "benchmarks/workloads.h"

namespace tessera::benchmarks {

double median_seconds(const World& world, const std::function<void()>& work, int inner,
                      int rounds) {
  using Clock = std::chrono::steady_clock;
  work();
  std::vector<double> samples;
  for (int round = 0; round < rounds; ++round) {
    world.communicator().barrier().wait();
    const Clock::time_point start = Clock::now();
    for (int i = 0; i < inner; ++i) work();
    samples.push_back(std::chrono::duration<double>(Clock::now() - start).count() / inner);
  }
  std::sort(samples.begin(), samples.end());
  return samples[samples.size() / 2];
}

}  // namespace tessera::benchmarks
