#include "tests/cuda/support.h"
#include "tests/ops/field_support.h"

namespace tessera::testing {
namespace {

RANKS_TEST("convolutions, pools and transforms on cuda are the CPU's, with their gradients") {
  on_ranks({3}, [](World& world) {
    for (const DType dtype : {DType::float32, DType::float64}) {
      const auto run = [&](Device device) {
        const DeviceMesh mesh(world, {3}, {.device = device});
        const DTensor x = to(field({2, 2, 9, 6}, 1, mesh, {Shard(2)}), dtype).requires_grad();
        const DTensor w = to(field({2, 1, 3, 2}, 2, mesh), dtype).requires_grad();
        const DTensor y =
            conv2d(x, w, {},
                   {.stride = {2, 1}, .padding = 1, .groups = 2, .padding_mode = PadMode::reflect});
        const DTensor spectrum =
            fft::rfftn(interpolate(max_pool2d(y, 2, {.stride = 1}), {7, 5}, Interpolation::linear),
                       {2, 3}, {.norm = fft::Norm::ortho});
        const DTensor total = sum(spectrum, 3).redistribute({Partial(ReduceOp::avg)});
        const std::vector<DTensor> grads = grad(mean(abs(total * total + 1)), {x, w});
        return std::vector{values_of(total), values_of(grads[0]), values_of(grads[1])};
      };
      const std::vector<Tensor> found = run(Device::cuda);
      const std::vector<Tensor> wanted = run(Device::cpu);
      for (int i = 0; i < 3; ++i) CHECK_LT(distance(found[i], wanted[i]), 1e-3);
    }
  });
}

}  // namespace
}  // namespace tessera::testing
