#include "tests/cuda/support.h"
#include "tests/support/pipelines.h"

namespace tessera::testing {
namespace {

void check_schedules(World& world, const char* dims, int steps) {
  const Tensor wanted = StagedTraining{.steps = steps}.losses(DeviceMesh(world, {-1}).local());
  const DeviceMesh mesh(world, parse_mesh_dims(dims), {.device = Device::cuda});
  int turn = 0;
  for (const char* schedule : kScheduleNames) {
    for (const int count : {2, 5}) {
      // The emulation is slow, so a short run takes each schedule with one of the two counts.
      if (steps < 20 && ++turn % 4 < 2) continue;
      INFO(dims, " ", schedule, " ", count);
      CHECK_LT(distance(StagedTraining{schedule, count, steps}.losses(mesh), wanted), 1e-4);
    }
  }
}

RANKS_TEST("a pipeline on cuda has one CPU's losses under every schedule") {
  on_ranks({3}, [](World& world) { check_schedules(world, "pp=3", 2); });
}

TEST_CASE("twenty steps of each pipeline on cuda" * doctest::test_suite("ranks") *
          doctest::skip()) {
  on_ranks({6}, [](World& world) { check_schedules(world, "pp=3,tp=2", 20); });
  on_ranks({8}, [](World& world) { check_schedules(world, "pp=2,fsdp=2,cp=2", 20); });
}

}  // namespace
}  // namespace tessera::testing
