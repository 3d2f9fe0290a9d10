#include "tests/cuda/training.h"

#include <cmath>

#include "tests/cuda/support.h"
#include "tests/support/decoders.h"
#include "tests/support/files.h"

namespace tessera::testing {
namespace {

Tensor losses(const DeviceMesh& mesh, const StepOptions& options) {
  const models::Decoder model(small_llama());
  models::Trainer training = start_training(model, mesh, options, 7);
  std::vector<double> all;
  for (int step = 1; step <= 4; ++step) all.push_back(training.step(batch_of(step)).item<double>());
  for (const DTensor& weight : model.parameters()) CHECK(weight.local().device() == mesh.device());
  return Tensor::from(all);
}

RANKS_TEST("training on cuda has the CPU's losses, with dropout, on each kind of mesh") {
  const auto check = [](World& world, const std::vector<MeshDim>& dims, bool bfloat16) {
    const StepOptions options{
        .lr = 1e-2, .clip = 0.5, .sequence_parallel = true, .bfloat16 = bfloat16};
    CHECK_LT(distance(losses({world, dims, {.device = Device::cuda}}, options),
                      losses({world, dims}, options)),
             bfloat16 ? 0.05 : 1e-4);
  };
  on_ranks({2}, [&](World& world) {
    for (const char* dim : {"dp", "fsdp", "cp", "tp"}) check(world, {{dim, 2}}, false);
  });
  on_ranks({3}, [&](World& world) { check(world, {{"cp", 3}}, true); });
  on_ranks({4}, [&](World& world) { check(world, {{"fsdp", 2}, {"tp", 2}}, true); });
}

RANKS_TEST(
    "training on packed documents has one rank's losses on cuda, and other ones than without") {
  const auto packed_losses = [](const DeviceMesh& mesh, bool packed) {
    const models::Decoder model(small_llama());
    models::Trainer training = start_training(model, mesh, {.lr = 1e-2}, 7);
    Batch batch = batch_of(1);
    if (packed)
      batch.documents = Tensor::from<int64_t>(
          {0, 0, 0, 0, 1, 1, 1, 1, 1, 2, 2, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1}, {2, 11});
    return Tensor::from<double>(
        {training.step(batch).item<double>(), training.step(batch).item<double>()});
  };
  on_ranks({4}, [&](World& world) {
    const DeviceMesh mesh(world, {{"dp", 2}, {"cp", 2}}, {.device = Device::cuda});
    const DeviceMesh alone = DeviceMesh(world, {4}).local();
    const Tensor wanted = packed_losses(alone, true);
    CHECK_LT(distance(packed_losses(mesh, true), wanted), 1e-4);
    CHECK_GT(distance(packed_losses(alone, false), wanted), 1e-4);
  });
}

RANKS_TEST("clipping on cuda equals the CPU's, and leaves alone a gradient that someone holds") {
  on_ranks({1, 2}, [](World& world) {
    const auto clipped = [&](Device device, double limit, double ord) {
      const DeviceMesh mesh(world, {world.size()}, {.device = device});
      std::vector<DTensor> leaves;
      const DTensor rows = distribute_tensor(noise({3, 1}), mesh, {Shard(0)});
      DTensor loss = zeros({}, mesh);
      // More than one launch takes, of which most share a bucket.
      for (int64_t i = 0; i < 100; ++i) {
        const DType dtype = i == 3 ? DType::float64 : i == 4 ? DType::float16 : DType::float32;
        const Tensor values = noise({i == 50 ? 9001 : i % 5}, dtype, i);
        leaves.push_back(distribute_tensor(values, mesh, {Replicate()}, {.from_own_copy = true})
                             .requires_grad());
        loss = loss + sum(square(leaves.back()) * rows);
      }
      backward(loss);
      const Tensor held = ord == 2 ? leaves[1].grad().local() : leaves[3].grad().local();
      const Tensor before = held.clone();
      const Tensor norm = nn::clip_grad_norm_async_(leaves, limit, {ord});
      CHECK(norm.device() == device);
      CHECK(identical(held, before));
      std::vector<double> all = {norm.item<double>()};
      for (const DTensor& leaf : leaves) {
        for (const double value : leaf.grad().local().to_vector<double>()) all.push_back(value);
      }
      return Tensor::from(all);
    };
    for (const auto& [limit, ord] : {std::pair(2.0, 2.0), {1e9, 2}, {0.5, INFINITY}, {3, 1}}) {
      CHECK_LE(deviation(clipped(Device::cuda, limit, ord), clipped(Device::cpu, limit, ord)),
               2e-3);
    }
  });
}

TEST_CASE("a captured step with numbers as operands replays on cuda and on the CPU") {
  simulate(2, [](World& world) {
    const auto on = [&](Device device) {
      return distribute_tensor(noise({5}), DeviceMesh(world, {2}, {.device = device}), {Shard(0)});
    };
    const auto step = [](const std::vector<DTensor>& x) {
      return std::vector{where(x[0] > 0.5, 2, pow(3, x[0]) * 0.25)};
    };
    const Tensor wanted = step({on(Device::cpu)})[0].full_tensor().local();
    const auto captured = graph::capture(step, {on(Device::cuda)});
    for (const Device device : {Device::cuda, Device::cpu}) {
      CHECK_LE(deviation(captured({on(device)})[0].full_tensor().local(), wanted), 1e-5);
    }
  });
}

TEST_CASE("a checkpoint goes from cuda to the CPU and back") {
  const TemporaryFolder folder;
  const Tensor wanted = noise({7, 5}, DType::bfloat16);
  const auto pass = [&](int ranks, Device device, bool loads) {
    simulate(ranks, [&](World& world) {
      const DeviceMesh mesh(world, {ranks}, {.device = device});
      DTensor x = distribute_tensor(loads ? noise({7, 5}, DType::bfloat16, 1) : wanted, mesh,
                                    {Shard(ranks % 2)});
      CheckpointState state;
      state.add("x", x);
      if (loads) load_checkpoint(world, folder / "saved", state);
      CHECK(x.local().device() == device);
      CHECK(identical(x.full_tensor().local().to(Device::cpu), wanted));
      save_checkpoint_async(world, folder / "saved", state).wait();
    });
  };
  pass(2, Device::cuda, false);
  pass(3, Device::cpu, true);
  pass(4, Device::cuda, true);
}

TEST_CASE("a custom op's kernel may work on the host") {
  const CustomOp twice({"twice",
                        [](const Signature& call) {
                          Rule rule;
                          const Rule::Factor i = rule.free(call.shapes[0][0]);
                          return rule.operand({i}).result({i}, DType::float64);
                        },
                        [](const Call& call, const Attributes& /*attributes*/) {
                          std::vector<double> values = call[0].to_vector<double>();
                          for (double& value : values) value *= 2;
                          return std::vector{Tensor::from(values)};
                        }});
  simulate(2, [&](World& world) {
    const DeviceMesh mesh(world, {2}, {.device = Device::cuda});
    const DTensor x = distribute_tensor(iota({5}), mesh, {Shard(0)});
    CHECK_EQ(sum(x + twice({x})).item<double>(), 30);
  });
}

}  // namespace
}  // namespace tessera::testing
