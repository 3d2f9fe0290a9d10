#include "tessera/placements/placement.h"

#include "tests/support/drawn_layout.h"
#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

TEST_CASE("placements print on one line") {
  CHECK(to_string(Placements{Shard(0), Replicate(), Partial(ReduceOp::max)}) ==
        "(Shard(0), Replicate, Partial(max))");
  CHECK(to_string(Shard(1, Split::sizes({3, 1})).with_order(1)) ==
        "Shard(1, sizes=[3, 1], order=1)");
  CHECK(to_string(Shard(0, Split::runs({{{0, 1}, {3, 4}}, {}})).of_factor(2, 3)) ==
        "Shard(0, runs=[0:1+3:4, -], outer=2, inner=3)");
  CHECK(to_string(Shard(0, Split::segments({8, 4, 4}, {2}))) == "Shard(0, segments=[8, 4, 4]/[2])");
}

TEST_CASE("the short forms parse") {
  CHECK(parse_placements("[R, S1, Z0, P, P(avg)]") ==
        Placements{Replicate(), Shard(1), Shard(0, Split::zigzag()), Partial(),
                   Partial(ReduceOp::avg)});
  CHECK(parse_placement(" Replicate() ") == Replicate());
}

TEST_CASE("any placements are read back from their text") {
  for (int seed = 0; seed < seed_count(300); ++seed) {
    Dice dice(seed);
    const Shape shape = draw_shape(dice, 3);
    const Shape mesh = draw_mesh_shape(dice, 12);
    const Placements placements =
        DrawnLayout(dice, shape, mesh, {ReduceOp::avg, ReduceOp::prod}).placements();
    REQUIRE(parse_placements(to_string(placements)) == placements);
  }
}

TEST_CASE("text that is no placement is refused with the place") {
  CHECK_ERROR(parse_placement(""), "Shard, Replicate or Partial");
  CHECK_ERROR(parse_placement("Shard(x)"), "a whole number", "character 7");
  CHECK_ERROR(parse_placement("Shard(99999999999)"), "a whole number");
  CHECK_ERROR(parse_placement("Shard(0, size=[1])"), "sizes, zigzag");
  CHECK_ERROR(parse_placement("Partial(mean)"), "mean", "avg");
  CHECK_ERROR(parse_placements("(R, S0"), "')'");
  CHECK_ERROR(parse_placements("R S0"), "the end");
}

TEST_CASE("a split with impossible numbers is refused when it is made") {
  CHECK_ERROR(Split::sizes({2, -1}), "-1", "negative");
  CHECK_ERROR(Split::units(0), "at least 1");
  CHECK_ERROR(Split::segments({4, 4, 4}, {2, 2}), "2 units for 3 segments");
}

}  // namespace
}  // namespace tessera::testing
