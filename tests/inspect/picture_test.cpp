#include <algorithm>

#include "tessera/tessera.h"

#include "tests/support/files.h"
#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

bool has(const std::string& picture, const std::string& part) {
  return picture.find(part) != std::string::npos;
}

TEST_CASE("a picture shows uneven and empty shards") {
  CHECK(draw(Layout({5}, {4}, {Shard(0)})) ==
        "[5] as (Shard(0)) on a mesh [4]\n"
        "0                  2                  4         5  dim 0\n"
        "┌──────────────────┬──────────────────┬─────────┐\n"
        "│        0         │        1         │    2    │\n"
        "└──────────────────┴──────────────────┴─────────┘\n"
        "Empty: 3\n"
        "Shards: [2], [1]\n");
}

TEST_CASE("a picture shows zigzag, replicas, terms and a third cut dim") {
  CHECK(has(draw(Layout({8}, {2}, {Shard(0, Split::zigzag())})),
            "│     0     │           1           │     0     │"));
  CHECK(has(draw(Layout({}, {2, 2}, {Replicate(), Partial()})), " 0+1, 2+3 "));
  const std::string cube = draw(Layout({2, 2, 2}, {2, 2, 2}, {Shard(0), Shard(1), Shard(2)}));
  CHECK((has(cube, " 3, 7 ") && has(cube, " 4, 5, 6, 7 ")));
  CHECK(has(draw(Layout({0, 3}, {2}, {Shard(1)})), "no elements"));
  CHECK_ERROR(draw(DTensor()), "draw", "undefined");
  CHECK_ERROR(draw_svg(Layout()), "draw", "empty");
}

TEST_CASE("a picture of 16,384 ranks stays small") {
  const Layout layout({100000, 7000}, {16, 128, 8}, {Replicate(), Shard(0), Shard(1)});
  const std::string picture = draw(layout);
  CHECK(std::ranges::count(picture, '\n') < 40);
  CHECK(has(picture, "│ 1023, … │"));
  CHECK(draw_svg(layout).size() < 50000);
}

TEST_CASE("a tensor's picture has its mesh's ranks, and its names stay text") {
  simulate(3, [](World& world) {
    const DTensor x =
        zeros({2}, DeviceMesh(world, {{"<a&\x01\xff>", 2}}, {.ranks = {2, 0}}), {Shard(0)});
    CHECK(has(draw(x), "│           2           │           0           │"));
    CHECK(has(draw_svg(x), "&lt;a&amp; \xef\xbf\xbd&gt;=2"));
  });
}

TEST_CASE("the README's picture is what the library draws") {
  simulate(6, [](World& world) {
    const DTensor x = zeros({5, 12}, DeviceMesh(world, {{"dp", 2}, {"cp", 3}}),
                            {Shard(0), Shard(1, Split::zigzag())});
    CHECK(draw_svg(x) == read_file(source_path("docs/sharding.svg")));
  });
}

TEST_CASE("a strip names all its ranks where there is room") {
  const std::string picture = draw(Layout({4, 5, 6}, {2, 2, 3}, {Shard(2), Shard(0), Shard(1)}));
  CHECK(has(picture, " 0, 1, 2, 6, 7, 8 "));
  CHECK(has(picture, " 3, 4, 5, 9, 10, 11 "));
}

}  // namespace
}  // namespace tessera::testing
