// Teaches a small language model to count, and lets it go on.

#include <iostream>

#include <tessera/models/models.h>
#include <tessera/tessera.h>

using namespace tessera;

int main(int argc, char** argv) {
  return launch(argc, argv, [](World& world) {
    const DeviceMesh mesh(world, {{"tp", -1}});
    const models::Decoder model({.vocabulary = 8,
                                 .layers = 1,
                                 .width = 16,
                                 .hidden = 16,
                                 .heads = 2,
                                 .kv_heads = 2,
                                 .depth = 8});
    models::shard(model, mesh);
    nn::initialize(model, mesh);
    models::Trainer trainer(model, {.lr = 0.02});
    const Batch batch =
        models::next_token_batch(Tensor::from(models::Tokens{0, 1, 2, 3, 4, 5, 6, 7}, {1, 8}));
    for (int step = 0; step < 40; ++step) trainer.step(batch);

    models::Generator generator(model);
    generator.feed({{0, 1, 2}});
    for (int64_t expected = 3; expected < 8; ++expected) {
      if (generator.next()[0] != expected) throw Error("the model has not learned to count");
    }
    if (world.rank() == 0) std::cout << "counted on " << world.size() << " ranks\n";
  });
}
