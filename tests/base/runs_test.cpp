#include "tessera/base/runs.h"

#include <algorithm>

#include "tests/support/drawn_layout.h"
#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

Indices draw_set(Dice& dice) {
  Indices set;
  bool inside = dice.one_in(2);
  for (int64_t index = 0, end = dice.below(30); index < end; ++index) {
    if (dice.one_in(3)) inside = !inside;
    if (inside) set.push_back(index);
  }
  return set;
}

TEST_CASE("runs that touch are joined and empty ones dropped") {
  const Runs runs = {{0, 2}, {2, 3}, {5, 5}, {6, 9}};
  CHECK(to_string(runs) == "0:3+6:9");
  CHECK(runs.size() == 6);
  CHECK(runs == Runs::merge({{6, 9}, {2, 3}, {0, 2}}));
  CHECK(to_string(Runs()) == "-");
}

TEST_CASE("runs that overlap, descend or are negative are refused") {
  CHECK_ERROR(Runs({{0, 4}, {3, 5}}), "Runs", "3:5", "4");
  CHECK_ERROR(Runs({{4, 5}, {0, 1}}), "ascend");
  CHECK_ERROR(Runs::range(-1, 2), "-1:2");
}

TEST_CASE("intersect, positions_of and take agree with plain lists") {
  for (int seed = 0; seed < seed_count(300); ++seed) {
    Dice dice(seed);
    const Indices a = draw_set(dice);
    const Indices b = draw_set(dice);
    Indices common;
    Indices positions;
    Indices taken;
    for (int64_t i = 0; i < std::ssize(a); ++i) {
      if (std::ranges::binary_search(b, i)) taken.push_back(a[i]);
      if (!std::ranges::binary_search(b, a[i])) continue;
      common.push_back(a[i]);
      positions.push_back(i);
    }
    REQUIRE(to_runs(a).to_vector() == a);
    REQUIRE(intersect(to_runs(a), to_runs(b)) == to_runs(common));
    REQUIRE(to_runs(a).positions_of(to_runs(b)) == to_runs(positions));
    REQUIRE(to_runs(a).take(to_runs(b)) == to_runs(taken));
  }
}

}  // namespace
}  // namespace tessera::testing
