#include <numeric>

#include "tessera/tessera.h"

#include "tests/support/dice.h"
#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

/// The busiest of 8 parts over their mean.
double imbalance(const Split& split, const std::vector<int64_t>& work) {
  const Layout layout({std::ssize(work)}, {8}, {Shard(0, split)});
  int64_t busiest = 0;
  for (int64_t part = 0; part < 8; ++part) {
    int64_t own = 0;
    for (const int64_t index : layout.indices({part})[0].to_vector()) own += work[index];
    busiest = std::max(busiest, own);
  }
  return 8 * static_cast<double>(busiest) /
         static_cast<double>(std::accumulate(work.begin(), work.end(), int64_t{0}));
}

TEST_CASE("visible keys are counted within each document and window") {
  CHECK(visible_keys({3, 0, 2}) == std::vector<int64_t>{1, 2, 3, 1, 2});
  CHECK(visible_keys({4, 1}, true, 2) == std::vector<int64_t>{1, 2, 2, 2, 1});
  CHECK(visible_keys({2, 1}, false) == std::vector<int64_t>{2, 2, 1});
}

TEST_CASE("a causal length of 8,191 is balanced within 3% over 8 ranks") {
  const std::vector<int64_t> work = visible_keys({8191});

  CHECK(imbalance(Split::chunks(), work) > 1.8);
  CHECK(imbalance(Split::zigzag(), work) < 1.03);
  CHECK(imbalance(balanced_by_work(work, 8), work) < 1.03);
}

TEST_CASE("packed documents of mixed lengths are balanced within 5%, in tokens too") {
  double worst[2] = {};
  for (int seed = 0; seed < seed_count(50); ++seed) {
    Dice dice(seed);
    std::vector<int64_t> lengths;
    for (int64_t left = 8191; left > 0; left -= lengths.back()) {
      lengths.push_back(1 + dice.below(std::min<int64_t>(left, 2 << dice.below(13))));
    }
    const std::vector<int64_t> work = visible_keys(lengths);
    const Split splits[] = {zigzag_by_document(lengths, 8), balanced_by_work(work, 8)};
    for (int i = 0; i < 2; ++i) {
      worst[i] = std::max(worst[i], imbalance(splits[i], work));
      CHECK(imbalance(splits[i], std::vector<int64_t>(8191, 1)) < 1.01);
    }
  }

  CHECK(worst[0] < 1.05);
  CHECK(worst[1] < 1.05);
}

RANKS_TEST("a batch is placed in one layout, with positions counted in each document") {
  on_ranks({2, 6}, [](World& world) {
    const DeviceMesh mesh(world, {{"dp", -1}, {"cp", 2}});
    const Tensor tokens = iota({2, 5}, DType::int64);
    const Tensor ids = Tensor::from<int64_t>({7, 7, 7, 2, 2, 2, 0, 0, 0, 0}, {2, 5});
    for (const Balance balance : {Balance::none, Balance::zigzag, Balance::by_work}) {
      const PlacedBatch batch =
          place_batch({.tokens = tokens, .labels = tokens, .documents = ids}, mesh,
                      {.batch_dims = {"dp"}, .sequence_dim = "cp", .balance = balance});
      CHECK(batch.tokens.layout().cut_dims(1) == MeshDimSet::of(1));
      for (const DTensor& part : {batch.labels, batch.positions, batch.documents}) {
        CHECK(part.layout() == batch.tokens.layout());
      }
      CHECK(identical(batch.tokens.full_tensor().local(), tokens));
      CHECK(batch.positions.to_vector<int>() == std::vector{0, 1, 2, 0, 1, 0, 0, 1, 2, 3});
    }
    CHECK(place_batch({.tokens = tokens}, mesh, {.sequence_dim = "cp"}).tokens.placements()[1] ==
          Shard(1, Split::zigzag()));
    CHECK_ERROR(place_batch({.tokens = tokens}, mesh,
                            {.sequence_dim = "cp", .balance = Balance::by_document}),
                "2 rows", "by_work");
    CHECK_ERROR(place_batch({.tokens = tokens, .labels = iota({2, 4})}, mesh, {}), "labels",
                "[2, 4]", "[2, 5]");
    CHECK_ERROR(place_batch({.tokens = tokens}, mesh, {.sequence_dim = "sp"}), "\"sp\"");
    CHECK_ERROR(zigzag_by_document({3, -2}, 2), "-2");
  });
}

}  // namespace
}  // namespace tessera::testing
