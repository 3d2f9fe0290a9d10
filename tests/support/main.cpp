#define DOCTEST_CONFIG_IMPLEMENT
#include "tessera/launch/launch.h"

#include "tests/support/testing.h"

namespace {

tessera::World* real_world = nullptr;

}  // namespace

void tessera::testing::on_ranks(std::initializer_list<int> sizes, Callback<World&> body) {
  for (const int size : sizes) {
    if (real_world == nullptr) {
      const auto program = [&](World& world) {
        INFO("rank ", world.rank(), " of ", size);
        body(world);
      };
      const bool at_once = std::getenv("TESSERA_TEST_PARALLEL") != nullptr;
      simulate(size, program, {at_once ? Schedule::parallel : Schedule::sequential});
    } else if (real_world->size() == size) {
      body(*real_world);
    }
  }
}

int main(int argc, char** argv) {
  doctest::Context context(argc, argv);
  if (!tessera::find_launcher()) return context.run();
  return tessera::launch(argc, argv, [&](tessera::World& world) {
    real_world = &world;
    context.addFilter("test-suite", "ranks");
    context.setOption("minimal", world.rank() != 0);
    // A rank that went on after a failure would be out of step with the others.
    context.setOption("abort-after", 1);
    if (context.run() != 0) throw tessera::Error("a test failed");
  });
}
