#include "tessera/placements/layout.h"

#include <map>

#include "tests/support/drawn_layout.h"
#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

/// The indices of dim 0 at each coordinate.
std::string pieces(int64_t extent, const Shape& mesh, const Placements& placements) {
  const Layout layout({extent}, mesh, placements);
  std::string line;
  for (int64_t i = 0; i < numel(mesh); ++i) {
    line += (i > 0 ? " " : "") + to_string(layout.indices(detail::unravel(i, mesh))[0]);
  }
  return line;
}

std::string plainest(int64_t extent, const Shape& mesh, const Placements& placements) {
  return to_string(Layout({extent}, mesh, placements).placements());
}

TEST_CASE("each split gives the pieces that its description says") {
  CHECK(pieces(5, {4}, {Shard(0)}) == "0:2 2:4 4:5 -");
  CHECK(pieces(5, {2, 2}, {Shard(0), Shard(0)}) == "0:2 2:3 3:4 4:5");
  CHECK(pieces(5, {2, 2}, {Shard(0).with_order(1), Shard(0)}) == "0:2 3:4 2:3 4:5");
  CHECK(pieces(4, {3}, {Shard(0, Split::sizes({1, 0, 3}))}) == "0:1 - 1:4");
  CHECK(pieces(12, {2}, {Shard(0, Split::units(4))}) == "0:8 8:12");
  CHECK(pieces(16, {2}, {Shard(0, Split::segments({8, 4, 4}))}) ==
        "0:4+8:10+12:14 4:8+10:12+14:16");
  CHECK(pieces(8, {2}, {Shard(0, Split::zigzag())}) == "0:2+6:8 2:6");
  CHECK(pieces(8, {2}, {Shard(0).of_factor(2, 1)}) == "0:2+4:6 2:4+6:8");
}

TEST_CASE("the normal form prefers few factors, then chunks, sizes, zigzag and runs") {
  CHECK(plainest(4, {2}, {Shard(0, Split::sizes({2, 2}))}) == "(Shard(0))");
  CHECK(plainest(12, {2}, {Shard(0).of_factor(1, 4)}) == "(Shard(0, sizes=[8, 4]))");
  CHECK(plainest(4, {2}, {Shard(0, Split::runs({{{0, 1}, {3, 4}}, {{1, 3}}}))}) ==
        "(Shard(0, zigzag))");
  CHECK(plainest(12, {2}, {Shard(0, Split::segments({4, 4, 4}))}) == "(Shard(0, outer=3))");
  CHECK(plainest(4, {1, 2}, {Shard(0), Partial()}) == "(Replicate, Partial(sum))");
  CHECK(plainest(4, {1, 2}, {Partial(), Shard(-1)}) == "(Replicate, Shard(0))");
}

TEST_CASE("a layout holds the reference's indices, and its placements give it back") {
  for (int seed = 0; seed < seed_count(400); ++seed) {
    Dice dice(seed);
    const Shape shape = draw_shape(dice, 2);
    const Shape mesh = draw_mesh_shape(dice, dice.pick<int>({2, 4, 6, 8, 12}));
    const DrawnLayout drawn(dice, shape, mesh,
                            dice.one_in(4) ? std::vector{ReduceOp::min} : std::vector<ReduceOp>());
    INFO(shape, " as ", to_string(drawn.placements()), " on ", mesh);
    const Layout layout(shape, mesh, drawn.placements());
    for (int64_t i = 0; i < numel(mesh); ++i) {
      const Coordinate at = detail::unravel(i, mesh);
      REQUIRE(layout.local_shape(at) == drawn.local_shape(at));
      for (int dim = 0; dim < shape.size(); ++dim) {
        REQUIRE(layout.indices(at)[dim].to_vector() == drawn.held(dim, at));
      }
    }
    REQUIRE(Layout(shape, mesh, layout.placements()) == layout);
  }
}

TEST_CASE("layouts are equal exactly when all coordinates hold the same indices") {
  Dice dice(1);
  int repeats = 0;
  for (const Shape& mesh : {Shape{2}, Shape{3}, Shape{2, 2}, Shape{2, 1, 3}}) {
    for (const int64_t extent : {0, 1, 2, 4, 6, 8, 12}) {
      std::map<std::vector<Indices>, Layout> by_indices;
      std::map<const void*, std::vector<Indices>> by_layout;
      for (int i = 0; i < seed_count(60); ++i) {
        const DrawnLayout drawn(dice, {extent}, mesh);
        INFO(extent, " as ", to_string(drawn.placements()), " on ", mesh);
        const Layout layout({extent}, mesh, drawn.placements());
        std::vector<Indices> held;
        for (int64_t at = 0; at < numel(mesh); ++at) {
          held.push_back(drawn.held(0, detail::unravel(at, mesh)));
        }
        const auto [known, is_new] = by_indices.emplace(held, layout);
        repeats += is_new ? 0 : 1;
        REQUIRE(known->second == layout);
        REQUIRE(by_layout.emplace(layout.identity(), held).first->second == held);
      }
    }
  }
  CHECK(repeats > 500);
}

TEST_CASE("layouts with other pending reductions differ") {
  const Layout sum({4}, {2}, {Partial()});
  CHECK(sum != Layout({4}, {2}, {Partial(ReduceOp::max)}));
  CHECK(sum.reduced() == Layout::replicated({4}, {2}));
}

TEST_CASE("a fine pattern in a huge dim is never written out") {
  const int64_t rows = int64_t{1} << 40;
  const Layout layout({rows * 4}, {2}, {Shard(0).of_factor(rows, 1)});
  CHECK(layout.local_shape({1}) == Shape{rows * 2});
  CHECK(Layout({rows * 4}, {2}, layout.placements()) == layout);
}

TEST_CASE("placements that do not fit are refused") {
  CHECK_ERROR(Layout({4}, {2, 2}, {Shard(0)}), "1 placements", "2 dims");
  CHECK_ERROR(Layout({4}, {2}, {Shard(1)}), "Shard(1)", "[4]");
  CHECK_ERROR(Layout({}, {2}, {Shard(0)}), "Shard(0)", "[]");
  CHECK_ERROR(Layout({4}, {-1, -2}, {Shard(0), Shard(0)}), "size 1 or more");
  CHECK_ERROR(Layout({4}, {2, 2}, {Partial(), Partial(ReduceOp::max)}), "do not commute");
  CHECK_ERROR(pieces(4, {2}, {Shard(0, Split::sizes({1, 2}))}), "add up to 3", "4 indices");
  CHECK_ERROR(pieces(4, {2, 2}, {Shard(0), Shard(0, Split::sizes({1, 1}))}), "4 pieces");
  CHECK_ERROR(pieces(10, {2}, {Shard(0, Split::units(4))}), "10 indices", "units of 4");
  CHECK_ERROR(pieces(10, {2}, {Shard(0, Split::segments({4, 4}))}), "add up to 8");
  CHECK_ERROR(pieces(4, {2}, {Shard(0, Split::runs({{{0, 3}}, {{2, 4}}}))}), "exactly once");
  CHECK_ERROR(pieces(10, {2}, {Shard(0).of_factor(3, 1)}), "factor of 10");
  CHECK_ERROR(pieces(8, {2, 2}, {Shard(0), Shard(0).of_factor(2, 1)}), "lies apart");
}

}  // namespace
}  // namespace tessera::testing
