// Training and decoding with the Llama of the examples.

#include "tessera/tessera.h"

#include "benchmarks/workloads.h"
#include "examples/common/training.h"
#include "examples/models/plans.h"

namespace tessera::benchmarks {

using namespace examples;

double train_tp(World& world) {
  const DeviceMesh mesh(world, {{"dp", 1}, {"cp", 1}, {"tp", -1}});
  Training training(
      {.vocabulary = 8192, .layers = 4, .width = 512, .hidden = 1408, .heads = 8, .kv_heads = 4},
      mesh, 0, 1e-4);
  const Tensor rows = randint(0, 8192, {4, 257}, mesh).local();
  return median_seconds(
      world, [&] { training.step(rows); }, 1, 3);
}

double decode(World& world) {
  constexpr int64_t kPosition = 128;
  const LlamaConfig config{
      .vocabulary = 32000, .layers = 12, .width = 768, .hidden = 2048, .heads = 12, .kv_heads = 4};
  const DeviceMesh mesh(world, {{"tp", -1}});
  const Llama model(config);
  nn::parallelize(model, mesh, tensor_parallel_plan(config));
  nn::initialize(model, mesh);

  const NoGrad inference;
  KvCache cache;
  model.features(randint(0, config.vocabulary, {1, kPosition}, mesh), &cache);
  const DTensor token = full({1, 1}, 1, mesh);
  const auto next_token = [&] {
    cache.length = kPosition;
    argmax(model(token, &cache)).item<int64_t>();
  };
  return median_seconds(world, next_token, 5);
}

}  // namespace tessera::benchmarks
