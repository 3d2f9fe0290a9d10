// Training and decoding with the Llama of the examples.

#include "tessera/tessera.h"

#include "benchmarks/workloads.h"
#include "examples/common/training.h"
#include "examples/models/plans.h"

namespace tessera::benchmarks {

using namespace examples;

namespace {

double training_step(World& world, const char* cut_by) {
  const DeviceMesh mesh(world, {{cut_by, -1}});
  const ShardableModel model(LlamaConfig{
      .vocabulary = 8192, .layers = 4, .width = 512, .hidden = 1408, .heads = 8, .kv_heads = 4});
  Training training(model, mesh, {.lr = 1e-4}, 0);
  const Batch batch = next_token_batch(randint(0, model.vocabulary, {4, 257}, mesh).local());
  return median_seconds(
      world, [&] { training.step(batch); }, 1, 3);
}

}  // namespace

double train_tp(World& world) { return training_step(world, "tp"); }

double train_fsdp(World& world) { return training_step(world, "fsdp"); }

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
