#include <algorithm>
#include <chrono>

#include "tessera/collectives/simulate.h"

#include "benchmarks/workloads.h"

namespace tessera::benchmarks {
namespace {

using Clock = std::chrono::steady_clock;

struct Span {
  Clock::time_point start;
  Clock::time_point end;
};

std::vector<Span> time_rounds(const Bench& bench, const std::function<void()>& work, int inner,
                              int rounds) {
  // A GPU works in order, so reading a value back waits for all that came before.
  const auto finish = [&] {
    if (bench.device == Device::cuda) Tensor::zeros({}, DType::float32, bench.device).item<float>();
  };
  work();
  finish();
  std::vector<Span> spans;
  for (int round = 0; round < rounds; ++round) {
    bench.world.communicator().barrier().wait();
    const Clock::time_point start = Clock::now();
    for (int i = 0; i < inner; ++i) work();
    finish();
    spans.push_back({start, Clock::now()});
  }
  return spans;
}

double median_of(const std::vector<Span>& spans) {
  std::vector<double> seconds;
  seconds.reserve(spans.size());
  for (const Span& span : spans) {
    seconds.push_back(std::chrono::duration<double>(span.end - span.start).count());
  }
  std::ranges::sort(seconds);
  return seconds[seconds.size() / 2];
}

}  // namespace

double Bench::median_seconds(const std::function<void()>& work, int inner, int rounds) const {
  return median_of(time_rounds(*this, work, inner, rounds)) / inner;
}

double Bench::median_seconds_simulated(
    const Shape& mesh_shape, const std::function<std::function<void()>(const DeviceMesh&)>& prepare,
    int inner) const {
  constexpr int kRounds = 3;
  const auto by_rank = simulate(static_cast<int>(numel(mesh_shape)), [&](World& simulated) {
    const DeviceMesh mesh(simulated, mesh_shape, {.device = device});
    const std::function<void()> work = prepare(mesh);
    std::vector<Span> spans = time_rounds({simulated, device}, work, inner, kRounds);
    // No rank tears down while another is still being timed.
    simulated.communicator().barrier().wait();
    return spans;
  });
  std::vector<Span> spans = by_rank[0];
  for (const std::vector<Span>& own : by_rank) {
    for (int round = 0; round < kRounds; ++round) {
      spans[round] = {std::min(spans[round].start, own[round].start),
                      std::max(spans[round].end, own[round].end)};
    }
  }
  return median_of(spans) / inner;
}

}  // namespace tessera::benchmarks
