#include "tessera/nn/layers.h"

#include "tessera/autograd/backward.h"
#include "tessera/ops/ops.h"

#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

RANKS_TEST("an embedding's padding row starts as zeros and gets no gradient") {
  on_ranks({1, 2, 4}, [](World& world) {
    const DeviceMesh mesh(world, {-1});
    for (const Placement& cut : Placements{Replicate(), Shard(0), Shard(1)}) {
      for (const int64_t row : {1, -2}) {
        const nn::Embedding table(3, 2, {.initializer = nn::constant(5), .padding_idx = row});
        table.weight.place("table", mesh, 0, cut);
        nn::initialize(table, mesh);
        backward(sum(table(arange(3, mesh))));
        const DTensor& weight = table.weight.stored();
        CHECK(weight.to_vector<float>() == std::vector<float>{5, 5, 0, 0, 5, 5});
        CHECK(weight.grad().to_vector<float>() == std::vector<float>{1, 1, 0, 0, 1, 1});
      }
    }
  });
  CHECK_ERROR(nn::Embedding(3, 2, {.padding_idx = 3}), "padding_idx is 3", "3 rows");
}

}  // namespace
}  // namespace tessera::testing
