// The algebra of one dim's layout, against brute force on plain lists.

#include <algorithm>
#include <set>

#include "tessera/placements/layout.h"

#include "tests/support/drawn_layout.h"
#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

using detail::DimLayout;

/// The indices at each coordinate, in row-major order.
using Table = std::vector<Indices>;

Table table_of(const DimLayout& dim, const Shape& mesh) {
  Table table;
  for (int64_t i = 0; i < numel(mesh); ++i) {
    table.push_back(dim.indices(detail::unravel(i, mesh)).to_vector());
  }
  return table;
}

/// The layout that the table alone leads to, which any other way to it must equal.
DimLayout from_table(const Table& table, const Shape& mesh, const DimLayout& like) {
  return {mesh, like.extent(), like.mesh_dims(),
          [&](const Coordinate& at) { return to_runs(table[detail::ravel(at, mesh)]); }};
}

void check_holds(const DimLayout& dim, const Shape& mesh, const Table& expected) {
  REQUIRE(table_of(dim, mesh) == expected);
  REQUIRE(dim == from_table(expected, mesh, dim));
}

std::vector<DimLayout> draw_dims(Dice& dice, const Shape& shape, const Shape& mesh) {
  return Layout(shape, mesh, DrawnLayout(dice, shape, mesh).placements()).dims();
}

int64_t draw_extent(Dice& dice) { return dice.pick<int64_t>({1, 2, 3, 4, 5, 6, 8, 12, 24}); }

void for_seeds(const std::function<void(Dice&, const Shape& mesh)>& check) {
  for (int seed = 0; seed < seed_count(300); ++seed) {
    INFO("seed ", seed);
    Dice dice(seed);
    check(dice, draw_mesh_shape(dice, dice.pick<int>({2, 4, 6, 8})));
  }
}

/// Whether each index lies at exactly one coordinate of `dim`'s own mesh dims.
bool covers_once(const DimLayout& dim, const Shape& mesh) {
  Indices all;
  detail::for_each_along(mesh, dim.mesh_dims(), detail::origin(mesh), [&](const Coordinate& at) {
    for (const int64_t index : dim.indices(at).to_vector()) all.push_back(index);
  });
  std::ranges::sort(all);
  return all == Runs::range(0, dim.extent()).to_vector();
}

TEST_CASE("merging two dims leaves the data where it is, and unmerging undoes it") {
  for_seeds([](Dice& dice, const Shape& mesh) {
    const Shape shape = {draw_extent(dice), draw_extent(dice)};
    const std::vector<DimLayout> dims = draw_dims(dice, shape, mesh);
    Table expected = table_of(dims[0], mesh);
    const Table columns = table_of(dims[1], mesh);
    for (size_t i = 0; i < expected.size(); ++i) {
      expected[i] = product(expected[i], columns[i], shape[1]);
    }
    const DimLayout merged = DimLayout::merge(dims[0], dims[1]);
    check_holds(merged, mesh, expected);

    const auto sides = merged.unmerge(shape[1]);
    REQUIRE(sides);
    REQUIRE(DimLayout::merge(sides->first, sides->second) == merged);
    // Where a piece is empty, either side may be the cause.
    if (std::ranges::find(expected, Indices()) == expected.end()) {
      REQUIRE(*sides == std::pair(dims[0], dims[1]));
    }
  });
}

TEST_CASE("a dim unmerges only into two whose product it is") {
  int refused = 0;
  for_seeds([&](Dice& dice, const Shape& mesh) {
    const DimLayout dim = draw_dims(dice, {draw_extent(dice)}, mesh)[0];
    const int64_t inner = dice.divisor(dim.extent());
    const auto sides = dim.unmerge(inner);
    if (!sides) {
      ++refused;
      return;
    }
    REQUIRE(sides->second.extent() == inner);
    REQUIRE((sides->first.mesh_dims() & sides->second.mesh_dims()).empty());
    REQUIRE(covers_once(sides->first, mesh));
    REQUIRE(covers_once(sides->second, mesh));
    REQUIRE(DimLayout::merge(sides->first, sides->second) == dim);
  });
  CHECK(refused > 0);
}

TEST_CASE("a window of a dim holds the positions whose indices were there") {
  for_seeds([](Dice& dice, const Shape& mesh) {
    const DimLayout dim = draw_dims(dice, {draw_extent(dice)}, mesh)[0];
    detail::Window window{dice.below(dim.extent()), 0, dice.pick<int64_t>({1, 1, 2, 3, -1, -2})};
    const int64_t room = window.step > 0 ? dim.extent() - 1 - window.start : window.start;
    window.count = dice.below(room / std::abs(window.step) + 2);
    Table expected;
    for (const Indices& held : table_of(dim, mesh)) {
      std::set<int64_t> image;
      expected.emplace_back();
      for (int64_t i = 0; i < window.count; ++i) {
        const int64_t index = window.start + i * window.step;
        if (!std::ranges::binary_search(held, index)) continue;
        expected.back().push_back(i);
        image.insert(index);
      }
      REQUIRE(window.image(to_runs(expected.back())).to_vector() ==
              Indices(image.begin(), image.end()));
    }
    check_holds(dim.window(window), mesh, expected);
  });
}

TEST_CASE("keeping some cuts gives a layout along just those mesh dims") {
  for_seeds([](Dice& dice, const Shape& mesh) {
    const DimLayout dim = draw_dims(dice, {draw_extent(dice)}, mesh)[0];
    MeshDimSet dims;
    for (int mesh_dim = 0; mesh_dim < mesh.size(); ++mesh_dim) {
      dims |= dice.one_in(2) ? MeshDimSet::of(mesh_dim) : MeshDimSet();
    }
    const DimLayout kept = dim.keeping(dims);
    REQUIRE(kept.mesh_dims() == (dim.mesh_dims() & dims));
    REQUIRE(covers_once(kept, mesh));
    if (!dim.is_cut()) return;
    const detail::DimFactor& last_cut =
        *std::find_if(dim.factors().rbegin(), dim.factors().rend(),
                      [](const detail::DimFactor& factor) { return !factor.cuts.empty(); });
    const MeshDimSet finest = MeshDimSet::of(last_cut.cuts.back().mesh_dim);
    REQUIRE(dim.keeping(dim.mesh_dims() - finest).contains(dim));
  });
}

TEST_CASE("one more cut divides each piece") {
  for_seeds([](Dice& dice, const Shape& mesh) {
    const DimLayout dim = draw_dims(dice, {draw_extent(dice)}, mesh)[0];
    const int mesh_dim = dice.below(mesh.size());
    if (dim.mesh_dims().contains(mesh_dim)) return;
    const DimLayout finer = dim.cut_by(mesh, mesh_dim);
    REQUIRE(covers_once(finer, mesh));
    REQUIRE(dim.contains(finer));
  });
}

TEST_CASE("a layout contains another exactly when it does at every coordinate") {
  for_seeds([](Dice& dice, const Shape& mesh) {
    const Shape shape = {draw_extent(dice)};
    const DimLayout a = draw_dims(dice, shape, mesh)[0];
    const DimLayout b = draw_dims(dice, shape, mesh)[0];
    for (const DimLayout& outer : {a, b.keeping(a.mesh_dims())}) {
      const Table more = table_of(outer, mesh);
      const Table less = table_of(b, mesh);
      const auto includes = [](const Indices& x, const Indices& y) {
        return std::ranges::includes(x, y);
      };
      REQUIRE(outer.contains(b) == std::equal(more.begin(), more.end(), less.begin(), includes));
    }
  });
}

}  // namespace
}  // namespace tessera::testing
