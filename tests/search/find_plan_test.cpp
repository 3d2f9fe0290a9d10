#include "tessera/checkpoint/detail/agreement.h"
#include "tessera/models/plan_search.h"
#include "tessera/tensor/memory.h"

#include "tests/search/support.h"

namespace tessera::testing {
namespace {

using detail::PlanData;

Tensor rows_on_meta(int64_t rows, int64_t width) {
  return Tensor::empty({rows, width}, DType::float32, Device::meta);
}

search::Plan plan_for_mlp(const ResidualMlp& model, const Shape& rows,
                          const std::vector<MeshDim>& dims, const search::Options& options = {}) {
  int ranks = 1;
  for (const MeshDim& dim : dims) ranks *= static_cast<int>(dim.size);
  std::optional<search::Plan> plan;
  dry_run(ranks, [&](World& world) {
    plan = search::find_plan(
        model, [&] { return model.loss(rows_on_meta(rows[0], rows[1])); }, DeviceMesh(world, dims),
        options);
  });
  return *plan;
}

std::string placements_in(const search::Plan& plan, const std::string& name) {
  return to_string(PlanData::of(plan).parameters.at(name).placements);
}

/// A user's op, of which the search knows only the rule.
const OpDefinition<> kRowProducts({
    .name = "row_products",
    .rule = [](const Signature& call) -> Rule {
      Rule rule;
      const Rule::Factor rows = rule.free(call.shapes[0][0]);
      const Rule::Factor columns = rule.whole(call.shapes[0][1]);
      return rule.operand({rows, columns}).operand({rows, columns}).result({rows}, call.dtypes[0]);
    },
    .composition = [](const std::vector<DTensor>& x, NoAttributes) -> std::vector<DTensor> {
      return {sum(x[0] * x[1], 1)};
    },
});

}  // namespace

TEST_CASE("a large batch is cut, and large weights by columns and rows") {
  const search::Plan many_rows = plan_for_mlp(ResidualMlp(256, 256, 3), {1 << 20, 256}, {{"x", 4}});
  CHECK_EQ(to_string(PlanData::of(many_rows).inputs.at("x")), "(Shard(0))");
  CHECK_EQ(placements_in(many_rows, "blocks.1.up.weight"), "(Replicate)");

  const search::Plan wide = plan_for_mlp(ResidualMlp(2048, 65536, 3), {256, 2048}, {{"x", 4}});
  CHECK_EQ(placements_in(wide, "blocks.1.up.weight"), "(Shard(0))");
  CHECK_EQ(placements_in(wide, "blocks.1.down.weight"), "(Shard(1))");
}

TEST_CASE("fused projections are cut by whole groups of heads within each segment") {
  const models::Decoder model({.vocabulary = 64,
                               .layers = 2,
                               .width = 8192,
                               .hidden = 8192,
                               .heads = 48,
                               .kv_heads = 6,
                               .depth = 128,
                               .model_type = "phi3"});
  std::optional<search::Plan> plan;
  dry_run(3, [&](World& world) {
    plan = models::find_plan(
        model, models::next_token_batch(Tensor::empty({1, 65}, DType::int64, Device::meta)),
        DeviceMesh(world, {{"x", 3}}));
  });
  const auto layout_of = [&](const std::string& name) {
    const PlanData::Parameter& parameter =
        PlanData::of(*plan).parameters.at("model.layers.1." + name);
    return Layout(parameter.shape, {3}, parameter.placements);
  };
  CHECK_EQ(
      layout_of("self_attn.qkv_proj.weight"),
      Layout({7680, 8192}, {3}, {Shard(0, Split::segments({6144, 768, 768}, {1024, 128, 128}))}));
  CHECK_EQ(layout_of("mlp.gate_up_proj.weight"),
           Layout({16384, 8192}, {3}, {Shard(0, Split::segments({8192, 8192}))}));
}

TEST_CASE("a limit holds in the dry run, and the least that is named is enough") {
  const ResidualMlp model(512, 4096, 8);
  const std::vector<MeshDim> dims = {{"x", 2}, {"y", 2}};
  const Shape rows = {16384, 512};
  const search::Plan loose = plan_for_mlp(model, rows, dims);
  const double limit = 0.75 * static_cast<double>(loose.peak_bytes());
  const search::Plan tight = plan_for_mlp(model, rows, dims, {.memory_bytes = limit});
  CHECK_GT(tight.step_seconds(), loose.step_seconds());
  // Only as many blocks are recomputed as need be.
  CHECK_GT(PlanData::of(tight).recomputed.size(), 0);
  CHECK_LT(PlanData::of(tight).recomputed.size(), 8);
  const DryRunReport report = dry_run(4, [&](World& world) {
    const ResidualMlp trained(512, 4096, 8);
    const DeviceMesh mesh(world, dims);
    tight.apply(trained, mesh);
    nn::initialize(trained, mesh);
    nn::AdamW optimizer(trained.parameters());
    for (int step = 0; step < 3; ++step) {
      const DTensor loss = trained.loss(rows_on_meta(rows[0], rows[1]));
      loss.backward();
      optimizer.step();
      optimizer.zero_grad();
    }
  });
  CHECK_LE(report.peak.total(), limit);
  CHECK_EQ(report.peak.total(), tight.peak_bytes());

  std::string message;
  try {
    plan_for_mlp(model, rows, dims, {.memory_bytes = 1e6});
  } catch (const Error& error) {
    message = error.what();
  }
  CHECK_NE(message.find("no plan fits in 1.00 MB"), std::string::npos);
  CHECK_NE(message.find("of optimizer state"), std::string::npos);
  const double least = std::stod(message.substr(message.find(" (") + 2));
  CHECK_LT(least, limit);
  CHECK_LE(plan_for_mlp(model, rows, dims, {.memory_bytes = least}).peak_bytes(), least);
}

TEST_CASE("pins hold for parameters, inputs and activations") {
  const ResidualMlp model(6, 8, 2);
  const search::Options options{.pins = {{"blocks.*.up.weight", {Shard(1)}},
                                         {"x", {Shard(0, Split::sizes({1, 4}))}},
                                         {"blocks.{0-1}.up.bias/gelu", {Shard(1)}}}};
  const search::Plan plan = plan_for_mlp(model, {5, 6}, {{"x", 2}}, options);
  simulate(2, [&](World& world) {
    const ResidualMlp own(6, 8, 2);
    const DeviceMesh mesh(world, {{"x", 2}});
    plan.apply(own, mesh);
    nn::initialize(own, mesh);
    CHECK_EQ(own.blocks[1].up.weight.stored().placements(), Placements{Shard(1)});
    const DTensor x = search::input(own, "x", drawn_values({5, 6}, 0));
    CHECK_EQ(x.local().size(0), world.rank() == 0 ? 1 : 4);
    CHECK_EQ(gelu(own.blocks[1].up(x)).placements(), Placements{Shard(1)});
  });
  CHECK_ERROR(
      plan_for_mlp(model, {5, 6}, {{"x", 2}}, {.pins = {{"blocks.*.upp.weight", {Shard(0)}}}}),
      "the pin \"blocks.*.upp.weight\" fits nothing");
  CHECK_ERROR(plan_for_mlp(model, {5, 6}, {{"x", 2}}, {.pins = {{"head.bias", {Shard(1)}}}}),
              "the pin of \"head.bias\"");
  CHECK_ERROR(
      plan_for_mlp(model, {5, 6}, {{"x", 2}}, {.pins = {{"x", {Shard(0)}}, {"x", {Shard(1)}}}}),
      "is both");
}

TEST_CASE("a user's op is planned by its rule") {
  const nn::Linear layer(512, 512);
  dry_run(4, [&](World& world) {
    const auto step = [&] {
      const DTensor x = search::input(layer, "x", rows_on_meta(1 << 18, 512));
      return sum(kRowProducts({layer(x), x}));
    };
    const search::Plan plan =
        search::find_plan(layer, step, DeviceMesh(world, {{"x", 4}}), {.memory_bytes = 8e8});
    // The limit leaves no room for the whole input, and the rule lets the op keep its rows cut.
    CHECK_EQ(to_string(PlanData::of(plan).inputs.at("x")), "(Shard(0))");
    CHECK_EQ(PlanData::of(plan).activations.count("bias/row_products"), 0);
  });
}

TEST_CASE("given a world, it chooses a mesh that is at least as quick as any of two dims") {
  const ResidualMlp model(4096, 16384, 2);
  std::optional<search::Plan> plan;
  dry_run(16, [&](World& world) {
    plan = search::find_plan(
        model, [&] { return model.loss(rows_on_meta(8192, 4096)); }, world);
  });
  CHECK_EQ(numel(PlanData::of(*plan).mesh_shape()), 16);
  for (const int64_t inner : {1, 4, 8})
    CHECK_LE(
        plan->step_seconds(),
        1.01 * plan_for_mlp(model, {8192, 4096}, {{"x", 16 / inner}, {"y", inner}}).step_seconds());
  CHECK_NE(to_string(*plan).find("The meshes tried were x=16"), std::string::npos);
}

TEST_CASE("find_plan refuses what it cannot plan, and leaves the model as it was") {
  const ResidualMlp model(6, 8, 1);
  const auto step = [&] { return model.loss(drawn_values({5, 6}, 0)); };
  CHECK_ERROR(step(), "input: the model has no plan", "\"x\"");
  simulate(1, [&](World& world) {
    const DeviceMesh mesh(world, {{"x", 1}});
    CHECK_ERROR(search::find_plan(model, step, mesh, {.memory_bytes = -1}), "memory_bytes is -1");
    CHECK_ERROR(search::find_plan(model, {}, mesh), "the step is empty");
    CHECK_ERROR(search::find_plan(
                    model, [] { return DTensor(); }, mesh),
                "runs no op");
    CHECK_ERROR(search::find_plan(
                    model, [&] { return model.head.weight.value() * 2; }, mesh),
                "returns the shape [3, 6]");
    CHECK_ERROR(search::find_plan(
                    model, [&] { return step() * step().item<double>(); }, mesh),
                "find_plan: item cannot be planned", "reads a value");
    CHECK_ERROR(search::find_plan(model, step, world, {.pins = {{"x", {Shard(0)}}}}),
                "pass a mesh");
    search::find_plan(model, step, mesh);
  });
  dry_run(32, [&](World& world) {
    CHECK_ERROR(search::find_plan(model, step, DeviceMesh(world, Shape{2, 2, 2, 2, 2})), "5 dims",
                "the limit is 4");
  });
  CHECK_FALSE(search::has_plan(model));
  for (const nn::NamedParameter& named : model.named_parameters()) {
    CHECK_FALSE(named.parameter.has_value());
    CHECK(named.parameter.placements().empty());
  }
}

TEST_CASE("no plan gains by leaving the work to other ranks than the first") {
  const ResidualMlp model(512, 2048, 2);
  const Tensor rows = rows_on_meta(1 << 16, 512);
  const auto loss_of = [&](const ResidualMlp& own) {
    const DTensor x = search::input(own, "x", rows);
    const DTensor longer = cat({x, x.narrow(0, 0, 1 << 15)}, 0);
    return mean(own.blocks[0].down(gelu(own.blocks[0].up(longer))));
  };
  std::optional<search::Plan> plan;
  dry_run(4, [&](World& world) {
    plan = search::find_plan(
        model, [&] { return loss_of(model); }, DeviceMesh(world, {{"x", 4}}));
  });
  for (int rank = 0; rank < 4; ++rank) {
    const auto train = [&](World& world) {
      const ResidualMlp own(512, 2048, 2);
      plan->apply(own, DeviceMesh(world, {{"x", 4}}));
      nn::initialize(own, DeviceMesh(world, {{"x", 4}}));
      loss_of(own).backward();
    };
    CHECK_LE(dry_run(4, train, {.rank = rank}).peak.total(), plan->peak_bytes());
  }
}

RANKS_TEST("a step that reaches outside of the search is refused before it changes anything") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {{"x", 2}});
    const ResidualMlp model(6, 8, 1);
    const Tensor rows = drawn_values({5, 6}, 0);
    const auto refused = [&](const std::function<void()>& extra) {
      const auto step = [&] {
        extra();
        return model.loss(rows);
      };
      CHECK_ERROR(search::find_plan(model, step, mesh), "find_plan", "from outside the step");
    };
    DTensor seen = zeros({}, mesh);
    refused([&] { seen += 8; });
    CHECK_EQ(seen.item<double>(), 0);
    refused([&] { distribute_tensor(rows, mesh, {Shard(0)}); });
    refused([&] { randn({3}, mesh); });
    DTensor cached;
    refused([&] {
      const DTensor bias = model.head.bias.value();
      cached = cached.defined() ? cached + bias : bias;
    });

    const DTensor weight = ones({3}, mesh).requires_grad();
    nn::SGD outer({weight}, {.lr = 1});
    sum(weight).backward();
    CHECK_ERROR(search::find_plan(model, [&] { return model.loss(rows); }, mesh,
                                  {.optimizer = [&] { return [&] { outer.step(); }; }}),
                "from outside the step");
    CHECK_EQ(sum(weight).item<double>(), 3);
  });
}

TEST_CASE("a loss that is kept holds nothing of a recomputed block") {
  const ResidualMlp model(64, 64, 1);
  const Tensor rows = drawn_values({256, 64}, 0);
  PlanData plan = PlanData::of(plan_for_mlp(model, rows.shape(), {{"x", 1}}));
  plan.recomputed = {{"blocks.0", detail::Recomputation::all},
                     {"head", detail::Recomputation::all}};
  simulate(1, [&](World& world) {
    const DeviceMesh mesh(world, {{"x", 1}});
    PlanData::wrap(plan).apply(model, mesh);
    nn::initialize(model, mesh);
    std::vector<DTensor> losses;
    std::vector<int64_t> held;
    for (int step = 0; step < 3; ++step) {
      losses.emplace_back(model.loss(rows)).backward();
      held.push_back(memory_stats().bytes_in_use);
    }
    CHECK_LT(held[2] - held[1], 256);
  });
}

RANKS_TEST("all ranks get one plan or one error, and the limit holds in memory_stats") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {{"x", 2}});
    const ResidualMlp model(32, 256, 6);
    const Tensor rows = drawn_values({512, 32}, 1);
    const auto step = [&] { return model.loss(rows); };
    CHECK_ERROR(search::find_plan(model, step, mesh, {.memory_bytes = 100}), "no plan fits");
    const double limit =
        0.6 * static_cast<double>(search::find_plan(model, step, mesh).peak_bytes());
    const search::Plan plan = search::find_plan(model, step, mesh, {.memory_bytes = limit});
    CHECK_EQ(to_json(plan), detail::broadcast_text(world, to_json(plan), 1));

    const int64_t before = memory_stats().bytes_in_use;
    reset_peak_memory();
    plan.apply(model, mesh);
    nn::initialize(model, mesh);
    nn::AdamW optimizer(model.parameters());
    for (int i = 0; i < 3; ++i) {
      step().backward();
      optimizer.step();
      optimizer.zero_grad();
    }
    CHECK_LE(memory_stats().peak_bytes - before, limit);
  });
}

}  // namespace tessera::testing
