// The tutorial of the first release, which now also checks the loss that it ends with.

#include <cmath>
#include <iostream>

#include <tessera/tessera.h>

using namespace tessera;

// The model knows nothing of ranks.
struct Mlp : nn::Module {
  Mlp() {
    add("up", up);
    add("down", down);
  }
  DTensor operator()(const DTensor& x) const { return down(gelu(up(x))); }

  nn::Linear up{16, 101};
  nn::Linear down{101, 16};
};

void train(World& world, int64_t tp, Device device) {
  // Where things lie: the hidden units are cut along tp, and the batch along dp.
  const DeviceMesh mesh(world, {{"dp", -1}, {"tp", tp}}, {.device = device});
  const Mlp model;
  nn::parallelize(model, mesh["tp"], {{"up", nn::ColumnWise{}}, {"down", nn::RowWise{}}});
  nn::initialize(model, mesh);
  if (world.rank() == 0) std::cout << draw(model.up.weight.stored());

  nn::AdamW optimizer(model.parameters(), {.lr = 2e-3});
  for (int step = 1; step <= 200; ++step) {
    const DTensor x = randn({33, 16}, mesh, {Shard(0), Replicate()});
    const DTensor loss = mse_loss(model(x), sin(x));
    backward(loss);
    optimizer.step();
    optimizer.zero_grad();
    if (step % 50 != 0 || world.is_dry_run()) continue;
    const float value = loss.item<float>();  // a collective, so outside the test of the rank
    if (world.rank() == 0) std::cout << "step " << step << " loss " << value << '\n';
    if (step == 200 && !(std::abs(value - 0.0534626) < 1e-3)) throw Error("the loss has changed");
  }
}

// train [TP] [DEVICE]
int main(int argc, char** argv) {
  return launch(argc, argv, [&](World& world) {
    train(world, argc > 1 ? std::stoi(argv[1]) : 1, parse_device(argc > 2 ? argv[2] : "cpu"));
  });
}
