#include "tessera/search/detail/name_ranges.h"

#include "tests/search/support.h"
#include "tests/support/files.h"

namespace tessera::testing {
namespace {

std::string first_plan_file() { return read_file(source_path("tests/search/data/plan-1.json")); }

/// Loads that file with one change, and applies it.
void apply_edited(const std::string& from, const std::string& to) {
  std::string text = first_plan_file();
  REQUIRE_NE(text.find(from), std::string::npos);
  text.replace(text.find(from), from.size(), to);
  const TemporaryFolder folder;
  write_file(folder / "edited.json", text);
  const search::Plan plan = search::load_plan(folder / "edited.json");
  dry_run(4, [&](World& world) {
    const ResidualMlp model(6, 8, 3);
    const DeviceMesh mesh(world, {{"x", 2}, {"y", 2}});
    try {
      plan.apply(model, mesh);
    } catch (const Error&) {
      for (const nn::NamedParameter& named : model.named_parameters())
        CHECK(named.parameter.placements().empty());
      throw;
    }
    nn::initialize(model, mesh);
    model.loss(drawn_values({5, 6}, 0)).backward();
  });
}

}  // namespace

TEST_CASE("a plan of version 1 opens, and does what it says") {
  const search::Plan plan = search::load_plan(source_path("tests/search/data/plan-1.json"));
  simulate(4, [&](World& world) {
    const ResidualMlp model(6, 8, 3);
    const DeviceMesh mesh(world, plan.mesh_dims());
    plan.apply(model, mesh);
    nn::initialize(model, mesh);
    CHECK_EQ(model.blocks[2].up.weight.stored().local().shape(), Shape{2, 6});
    CHECK_EQ(model.blocks[2].up.weight.value().placements(), Placements{Replicate(), Shard(0)});
    CHECK_EQ(model.blocks[0].down.weight.stored().local().shape(), Shape{3, 4});
    // A batch of another size is steered too.
    const DTensor x = search::input(model, "x", drawn_values({9, 6}, 0));
    CHECK_EQ((x + model.blocks[0].down(gelu(model.blocks[0].up(x)))).placements(),
             Placements{Shard(0), Shard(1)});
    CHECK_ERROR(search::input(model, "y", drawn_values({5, 6}, 0)), "plan-1.json",
                "no input \"y\"");
    CHECK_ERROR(plan.apply(model, mesh), "is placed already");
    CHECK_ERROR(plan.apply(ResidualMlp(6, 8, 3), DeviceMesh(world, {{"x", 4}})),
                "it is for the mesh x=2,y=2");
    CHECK_ERROR(plan.apply(ResidualMlp(6, 8, 4), mesh),
                "lacks the model's parameter \"blocks.3.up.weight\"");
    CHECK_ERROR(plan.apply(ResidualMlp(6, 8, 2), mesh), "no parameter \"blocks.2.down.bias\"");
    CHECK_ERROR(plan.apply(ResidualMlp(6, 9, 3), mesh),
                "\"blocks.0.up.weight\" as [8, 6], but the model as [9, 6]");
  });
}

TEST_CASE("a plan is written with a line for like blocks, and read back as it was") {
  const TemporaryFolder folder;
  // As an editor on Windows saves it.
  std::string saved = "\xef\xbb\xbf";
  for (const char c : first_plan_file()) saved += c == '\n' ? "\r\n" : std::string(1, c);
  write_file(folder / "a.json", saved);
  const search::Plan plan = search::load_plan(folder / "a.json");
  search::save_plan(plan, folder / "b.json");
  CHECK_EQ(to_json(search::load_plan(folder / "b.json")), to_json(plan));
  const std::string line =
      R"json("blocks.{0,2}.down.weight": {"shape":[6,8],"placements":"(Replicate, Shard(1))",)json";
  CHECK_NE(to_json(plan).find("\n    " + line), std::string::npos);
  CHECK_NE(to_string(plan).find("blocks.{0-2}.down.bias/add#2  result 0 to (Shard(0), Shard(1))"),
           std::string::npos);
}

TEST_CASE("a mistake in a plan's file is refused by its place") {
  CHECK_ERROR(apply_edited("\"version\": 1", "\"version\": 2"), "edited.json", "\"version\" is 2",
              "version 1");
  CHECK_ERROR(apply_edited("\"recompute\"", "\"recomputed\""), "no key \"recomputed\"");
  CHECK_ERROR(apply_edited("x=2,y=2", "x=2,x=2"), "mesh");
  CHECK_ERROR(apply_edited("x=2,y=2", "x=2,y=-1"), "mesh");
  CHECK_ERROR(apply_edited("(R, S0)", "(R)"), "blocks.{0-2}.up.bias",
              "a placement for each dim of x=2,y=2");
  CHECK_ERROR(apply_edited("(R, S0)", "(R, S1)"), "blocks.{0-2}.up.bias");
  CHECK_ERROR(apply_edited("(R, S0)", "(R, P(sum))"), "cannot be Partial");
  CHECK_ERROR(apply_edited("[8]", "[-8]"), "[-8] is not a shape");
  CHECK_ERROR(apply_edited("[\"x\"]", "[\"y\"]"),
              "\"y\" is no dim of x=2,y=2 along which it is replicated");
  CHECK_ERROR(apply_edited("{0,2}", "{0-2}"), "\"blocks.1.down.weight\" has another entry");
  CHECK_ERROR(apply_edited("{0,2}", "{2-0}"), "{2-0} is no list of numbers");
  CHECK_ERROR(apply_edited("{0,2}", "{0-99999999999}"), "more than 1000000 names");
  CHECK_ERROR(apply_edited("\"all\"", "true"), "blocks.0", "true is not a string");
  CHECK_ERROR(apply_edited("\"blocks.0\": ", "\"block.0\": "), "no block \"block.0\"");
  CHECK_ERROR(apply_edited("down.bias/add", "down.bais/add"),
              "no parameter or input \"blocks.0.down.bais\"");
  CHECK_ERROR(apply_edited("{\"0\": \"(S0, S1)\"}", "{\"1\": \"(S0, S1)\"}"),
              "blocks.0.down.bias/add#2 has no result 1");
  CHECK_ERROR(apply_edited("(S0, S1)", "(S0, S2)"), "edited.json");
  CHECK_ERROR(apply_edited("\"cheap ops\"}", "\"cheap ops\","), "edited.json", "JSON");
}

TEST_CASE("ranges of numbers in names stand for the same names") {
  detail::NamedTexts entries;
  for (const int stage : {0, 1, 10}) {
    for (const int layer : {0, 1, 2})
      entries.emplace_back("s." + std::to_string(stage) + ".l." + std::to_string(layer) + ".w",
                           layer == 0 ? "a" : "b");
  }
  entries.emplace_back("s.007.", "a");
  const detail::NamedTexts merged = detail::with_ranges(entries);
  CHECK_EQ(merged, detail::NamedTexts{
                       {"s.007.", "a"}, {"s.{0-1,10}.l.0.w", "a"}, {"s.{0-1,10}.l.{1-2}.w", "b"}});
  detail::NamedTexts again;
  for (const auto& [name, text] : merged) {
    for (const std::string& own : detail::without_ranges(name, 100)) again.emplace_back(own, text);
  }
  CHECK(std::ranges::is_permutation(again, entries));
}

}  // namespace tessera::testing
