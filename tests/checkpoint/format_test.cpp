#include "tessera/checkpoint/detail/coverage.h"
#include "tessera/ops/ops.h"

#include "tests/checkpoint/support.h"
#include "tests/support/drawn_layout.h"

namespace tessera::testing {
namespace {

/// Loads a sample that the tests keep. That of version 2 has more layouts, and an older checkpoint.
void check_sample(const World& world, const std::string& dir, int version, int64_t saved_step) {
  const DeviceMesh mesh(world, {-1});
  std::map<std::string, Tensor> expected = {{"weight", iota({5, 4})},
                                            {"zigzag", iota({8}, DType::bfloat16)},
                                            {"mask", iota({3}, DType::boolean)},
                                            {"scalar", Tensor::full({}, -7, DType::int64)},
                                            {"empty", iota({0, 2})}};
  if (version == 2) {
    for (const char* name : {"sizes", "runs", "order", "factor", "slice", "stage"}) {
      expected[name] = iota({12}, DType::int32);
    }
  }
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
  load_checkpoint(world, dir, state);
  for (const auto& [name, whole] : expected) CHECK(holds(tensors[name], whole));
  CHECK(step == saved_step);
  CHECK(config == "{\"name\": \"é\"}\n");
  CHECK(bytes == "\xff\x01");
  CHECK(generator_state() == GeneratorState{42, 3});
}

// Every later release must open these folders. Never write them anew.
RANKS_TEST("checkpoints of format versions 1 and 2 open") {
  on_ranks({1, 3}, [](World& world) {
    check_sample(world, source_path("tests/checkpoint/data/version-1"), 1, 10);
    check_sample(world, source_path("tests/checkpoint/data/version-2"), 2, 10);
    check_sample(world, source_path("tests/checkpoint/data/version-2/data-1"), 2, 9);
  });
}

RANKS_TEST("a folder of version 1 is saved into, and keeps that checkpoint while it is wanted") {
  on_ranks({3}, [](World& world) {
    const SharedFolder folder(world);
    folder.alone([&] {
      std::filesystem::copy(source_path("tests/checkpoint/data/version-1"), folder.path,
                            std::filesystem::copy_options::recursive);
    });
    const DTensor x = spread(iota({4}), DeviceMesh(world, {-1}), {Shard(0)});
    save_checkpoint(world, folder.path, only(x), {.keep = 2});
    check_sample(world, folder.path + "/data-1", 1, 10);
    load_checkpoint(world, folder.path, only(x));
    CHECK(holds(x, iota({4})));
    save_checkpoint(world, folder.path, only(x));
    CHECK(!folder.listing().contains("data-1"));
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
}  // namespace tessera::testing
