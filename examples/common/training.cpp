#include "examples/common/training.h"

#include "tessera/autograd/backward.h"
#include "tessera/context_parallel/batch.h"
#include "tessera/ops/ops.h"

#include "examples/models/plans.h"

namespace tessera::examples {
namespace {

std::vector<DTensor> shard_and_initialize(const Llama& model, const LlamaConfig& config,
                                          const DeviceMesh& mesh, uint64_t seed) {
  nn::parallelize(model, mesh["tp"], tensor_parallel_plan(config));
  manual_seed(seed);
  nn::initialize(model, mesh);
  return model.parameters();
}

}  // namespace

Training::Training(const LlamaConfig& config, const DeviceMesh& mesh, uint64_t seed, double lr)
    : mesh_(mesh),
      model_(config),
      optimizer_(shard_and_initialize(model_, config, mesh, seed), {.lr = lr}) {}

double Training::step(const Tensor& rows) {
  const int64_t length = rows.size(1) - 1;
  const PlacedBatch batch =
      place_batch({.tokens = rows.narrow(1, 0, length), .labels = rows.narrow(1, 1, length)}, mesh_,
                  {.batch_dims = {"dp"}, .sequence_dim = "cp"});
  const DTensor loss = cross_entropy(flatten(model_(batch.tokens), 0, 1), flatten(batch.labels));
  backward(loss);
  optimizer_.step();
  optimizer_.zero_grad();
  return loss.item<double>();
}

}  // namespace tessera::examples
