#include "tests/support/experts.h"

#include "tessera/ops/ops.h"
#include "tessera/tensor/detail/local_groups.h"

#include "tests/cuda/support.h"

namespace tessera::testing {
namespace {

TEST_CASE("grouped products on cuda are the CPU's, whether or not their rows are aligned") {
  const std::vector<detail::local::RowGroup> groups = detail::local::groups_of({3, 0, 9, 1, 0});
  for (const DType dtype : kFloatDTypes) {
    for (const int64_t width : {8, 5}) {
      INFO(to_string(dtype), " ", width);
      const auto product = [&](Device device) {
        const Tensor x = noise({13, width}, dtype).to(device);
        const Tensor matrices = noise({5, 16, width}, dtype, 1).to(device).transpose(1, 2);
        Tensor y = detail::local::grouped_matmul(x, matrices, groups);
        detail::local::add_grouped_matmul(y, x, matrices, groups);
        return y;
      };
      const auto gradient = [&](Device device) {
        Tensor out = Tensor::ones({5, width, 16}, dtype, device);
        detail::local::grouped_outer(noise({13, width}, dtype).to(device),
                                     noise({13, 16}, dtype, 2).to(device), groups, false, out);
        return out;
      };
      CHECK_LT(gpu_deviation(product), 2 * tolerance(dtype));
      CHECK_LT(gpu_deviation(gradient), tolerance(dtype));
    }
  }
}

RANKS_TEST("a model with experts on cuda has one CPU's losses") {
  on_ranks({3, 4}, [](World& world) {
    const StagedTraining training{
        .micro_batches = world.size() - 2, .steps = 2, .config = five_experts()};
    const DeviceMesh mesh(world, parse_mesh_dims(world.size() == 3 ? "ep=3" : "fsdp=2,ep=2"),
                          {.device = Device::cuda});
    CHECK_LT(distance(training.losses(mesh), training.losses(DeviceMesh(world, {-1}).local())),
             1e-4);
  });
}

}  // namespace
}  // namespace tessera::testing
