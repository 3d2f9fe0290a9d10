#include "tessera/checkpoint/detail/index.h"
#include "tessera/ops/ops.h"

#include "tests/checkpoint/support.h"
#include "tests/support/drawn_layout.h"

namespace tessera {
namespace {

using namespace testing;

// Every later release must open this folder. Never write it anew.
RANKS_TEST("a checkpoint of format version 1 opens") {
  on_ranks({1, 3}, [](World& world) {
    const DeviceMesh mesh(world, {-1});
    const std::map<std::string, Tensor> expected = {{"weight", iota({5, 4})},
                                                    {"zigzag", iota({8}, DType::bfloat16)},
                                                    {"mask", iota({3}, DType::boolean)},
                                                    {"scalar", Tensor::full({}, -7, DType::int64)},
                                                    {"empty", iota({0, 2})}};
    std::map<std::string, DTensor> tensors;
    CheckpointState state;
    for (const auto& [name, whole] : expected) {
      tensors[name] = spread(Tensor::full(whole.shape(), 0, whole.dtype()), mesh,
                             whole.ndim() == 0 ? Placements{Replicate()} : Placements{Shard(0)});
      state.add(name, tensors[name]);
    }
    int64_t step = 0;
    std::string config;
    std::string bytes;
    state.add("step", step);
    state.add("config", config);
    state.add("bytes", bytes);
    load_checkpoint(world, source_path("tests/checkpoint/data/version-1"), state);
    for (const auto& [name, whole] : expected) CHECK(holds(tensors[name], whole));
    CHECK(step == 10);
    CHECK(config == "{\"name\": \"é\"}\n");
    CHECK(bytes == "\xff\x01");
    CHECK(generator_state() == GeneratorState{42, 3});
  });
}

TEST_CASE("the check of coverage agrees with counting each element") {
  int whole = 0;
  for (int seed = 0; seed < seed_count(3000); ++seed) {
    Dice dice(seed);
    detail::IndexedTensor tensor{DType::float32, {1 + dice.below(3), 1 + dice.below(3)}};
    std::vector<int> counts(numel(tensor.shape));
    for (int left = 1 + dice.below(3); left > 0; --left) {
      Indices held[2];
      for (const int dim : {0, 1}) {
        for (int64_t i = 0; i < tensor.shape[dim]; ++i) {
          if (dice.one_in(2)) held[dim].push_back(i);
        }
      }
      tensor.pieces.push_back({"", {to_runs(held[0]), to_runs(held[1])}});
      for (const int64_t element : product(held[0], held[1], tensor.shape[1])) ++counts[element];
    }
    const bool once = counts == std::vector<int>(counts.size(), 1);
    whole += once;
    CHECK(detail::coverage_fault(tensor).empty() == once);
  }
  CHECK(whole > 50);
}

}  // namespace
}  // namespace tessera
