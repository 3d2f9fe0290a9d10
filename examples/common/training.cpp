#include "examples/common/training.h"

#include "tessera/autograd/backward.h"
#include "tessera/dtensor/distribute.h"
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
  Placements by_rows(mesh_.ndim());
  by_rows[mesh_.dim("dp")] = Shard(0);
  const DTensor tokens = distribute_tensor(rows, mesh_, by_rows, {.from_own_copy = true});

  const DTensor logits = model_(slice(tokens, 1, 0, -1));
  const DTensor loss = cross_entropy(flatten(logits, 0, 1), flatten(slice(tokens, 1, 1, {})));
  backward(loss);
  optimizer_.step();
  optimizer_.zero_grad();
  return loss.item<double>();
}

}  // namespace tessera::examples
