// Captured graphs and gradients of gradients, on a chain of layers with its rows cut.

#include "tessera/tessera.h"

#include "benchmarks/workloads.h"

namespace tessera::benchmarks {
namespace {

constexpr int64_t kChainWidth = 128;

/// The input, and then each layer's weight.
std::vector<DTensor> chain_tensors(const DeviceMesh& mesh, int64_t layers) {
  std::vector<DTensor> tensors = {randn({256, kChainWidth}, mesh, {Shard(0)}).requires_grad()};
  for (int64_t i = 0; i < layers; ++i)
    tensors.push_back((randn({kChainWidth, kChainWidth}, mesh) * 0.01).requires_grad());
  return tensors;
}

DTensor chain_loss(const std::vector<DTensor>& tensors) {
  DTensor x = tensors[0];
  for (size_t i = 1; i < tensors.size(); ++i) x = x + tanh(matmul(x, tensors[i]));
  return mean(square(x));
}

auto gradient_penalty(int64_t layers) {
  return [=](const Bench& bench) -> Result {
    const std::vector<DTensor> tensors = chain_tensors(bench.mesh(), layers);
    const auto step = [&] {
      backward(sum(square(grad(chain_loss(tensors), {tensors[0]}, {.create_graph = true})[0])));
    };
    return {bench.median_seconds(step), static_cast<double>(layers)};
  };
}

auto capture_and_replay(int64_t layers) {
  return [=](const Bench& bench) -> Result {
    const std::vector<DTensor> tensors = chain_tensors(bench.mesh(), layers);
    const auto passes = [](const std::vector<DTensor>& inputs) {
      const DTensor loss = chain_loss(inputs);
      backward(loss);
      return std::vector{loss};
    };
    return {bench.median_seconds([&] { graph::capture(passes, tensors)(tensors); }),
            static_cast<double>(layers)};
  };
}

}  // namespace

Workloads graph_workloads() {
  return {{"gradient_penalty", gradient_penalty(50)},
          {"gradient_penalty_10x", gradient_penalty(500)},
          {"capture", capture_and_replay(50)},
          {"capture_10x", capture_and_replay(500)}};
}

}  // namespace tessera::benchmarks
