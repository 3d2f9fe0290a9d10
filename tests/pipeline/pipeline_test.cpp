#include <random>

#include <nlohmann/json.hpp>

#include "tessera/tessera.h"

#include "tests/support/files.h"
#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

using nn::MicroBatch;
using nn::PipelineAction;
using nn::PipelineSchedule;

/// One-device code with all that a chain of layers lacks: a skip over a stage, a mask and a pending
/// sum that cross, a layer that runs twice, a weight used bare, one whose result leads nowhere, and
/// a buffer.
class Branching : public nn::Module {
 public:
  Branching() {
    add("first", first);
    add("twice", twice);
    add("unused", unused);
    add("middle", middle);
    add("counter", counter);
    add("last", last);
  }

  DTensor operator()(const DTensor& input) const {
    const DTensor skip = twice(tanh(first(input)));
    const DTensor mask = unused(skip) > 0;
    const auto inner = [this, mask](const std::vector<DTensor>& x) {
      return where(mask, dropout(matmul(x[0], middle.weight.value()), 0.25), x[0]);
    };
    const DTensor hidden = recompute(inner, {skip * 2});
    {
      const NoGrad unrecorded;
      DTensor calls = counter.calls.stored();
      calls += 1;
    }
    return last(twice(hidden) + last(skip) * input);
  }

  struct Counter : nn::Module {
    Counter() { add("calls", calls); }
    nn::Parameter calls{{1}, nn::constant(0), {.trainable = false}};
  };

  nn::Linear first{5, 5};
  nn::Linear twice{5, 5};
  nn::Linear unused{5, 5};
  nn::Linear middle{5, 5, {.bias = false}};
  Counter counter;
  nn::Linear last{5, 5};
};

const nn::StagePlan kFourStages = {
    {"first", "twice", "unused"}, {"middle"}, {"counter"}, {"twice", "last"}};

Placements rows_cut(const DeviceMesh& mesh) {
  Placements placements(mesh.ndim());
  if (std::ranges::count(mesh.names(), "dp") > 0) placements[mesh.dim("dp")] = Shard(0);
  return placements;
}

using Stepper = std::function<DTensor(const Branching&, const DTensor& input)>;

/// After two steps that add up: the loss, the next random number, and all gradients, the input's
/// too. A gradient that is absent counts as one 99.
Tensor outcome(const DeviceMesh& mesh, const Stepper& step, const nn::StageOptions& stages = {}) {
  const Branching model;
  if (std::ranges::count(mesh.names(), "tp") > 0) {
    nn::parallelize(
        model, mesh["tp"],
        {{"first", nn::ColumnWise{}}, {"twice", nn::RowWise{}}, {"last", nn::Input{Replicate()}}});
  }
  if (std::ranges::count(mesh.names(), "pp") > 0)
    nn::place_stages(model, mesh["pp"], kFourStages, stages);
  manual_seed(5);
  nn::initialize(model, mesh);
  const DTensor input = randn({7, 3, 5}, mesh, rows_cut(mesh)).requires_grad();
  step(model, input);
  const auto whole = [&](const DTensor& x) {
    return x.redistribute(mesh, Placements(mesh.ndim())).to_vector<double>();
  };
  std::vector<double> all = whole(step(model, input));
  all.push_back(rand({}, mesh).item<double>());
  std::vector<DTensor> leaves = model.parameters();
  leaves.push_back(input);
  for (const DTensor& leaf : leaves) {
    for (const double value : leaf.grad().defined() ? whole(leaf.grad()) : std::vector{99.0})
      all.push_back(value);
  }
  return Tensor::from(all);
}

DTensor at_once(const Branching& model, const DTensor& input) {
  const DTensor loss = mean(square(model(input)));
  backward(loss);
  return loss;
}

Stepper by_schedule(const PipelineSchedule& schedule, const std::vector<int64_t>& rows) {
  return [=](const Branching& model, const DTensor& input) {
    return nn::run_pipeline(model, schedule, rows, [&](const MicroBatch& part) {
      return sum(square(model(part.of(input)))) / input.numel();
    });
  };
}

Tensor outcome_alone() {
  return simulate(1, [](World& world) { return outcome(DeviceMesh(world, {1}), at_once); })[0];
}

/// Any order that the dependencies allow, with some backwards in two parts.
PipelineSchedule drawn_schedule(const std::vector<int>& ranks, int micro_batches,
                                std::mt19937& dice) {
  using enum PipelineAction::Kind;
  const int last = static_cast<int>(ranks.size()) - 1;
  std::vector<std::vector<PipelineAction>> lists(std::ranges::max(ranks) + 1);
  std::vector<PipelineAction> ready;
  ready.reserve(micro_batches);
  for (int part = 0; part < micro_batches; ++part) ready.push_back({forward, 0, part});
  while (!ready.empty()) {
    std::swap(ready[dice() % ready.size()], ready.back());
    const auto [kind, stage, part] = lists[ranks[ready.back().stage]].emplace_back(ready.back());
    ready.pop_back();
    const auto any_backward = dice() % 2 == 0 ? backward : input_gradient;
    if (kind == forward)
      ready.push_back({stage < last ? forward : any_backward, std::min(stage + 1, last), part});
    if (kind == input_gradient) ready.push_back({weight_gradient, stage, part});
    if ((kind == backward || kind == input_gradient) && stage > 0)
      ready.push_back({any_backward, stage - 1, part});
  }
  return PipelineSchedule(std::move(lists));
}

/// Two layers on two stages.
struct TwoStages : nn::Module {
  explicit TwoStages(const DeviceMesh& mesh) {
    add("first", first);
    add("second", second);
    nn::place_stages(*this, mesh["pp"], {{"first"}, {"second"}});
    nn::initialize(*this, mesh);
  }

  nn::Linear first{3, 3};
  nn::Linear second{3, 3};
};

void run_two_stages(
    const std::function<DTensor(const TwoStages&, const DTensor&, const MicroBatch&)>& loss) {
  simulate(2, [&](World& world) {
    const DeviceMesh mesh(world, {{"pp", 2}});
    const TwoStages model(mesh);
    nn::run_pipeline(model, PipelineSchedule::one_f_one_b(2, 3), 6, [&](const MicroBatch& part) {
      return loss(model, ones({part.rows, 3}, mesh), part);
    });
  });
}

TEST_CASE("at names any slice of a mesh, and parameters can live on it") {
  simulate(6, [](World& world) {
    const DeviceMesh mesh(world, {{"tp", 2}, {"pp", 3}});
    const DeviceMesh slice = mesh.at("pp", 1);
    CHECK(slice.ranks() == std::vector{1, 4});
    CHECK(slice.names() == std::vector<std::string>{"tp"});
    CHECK(slice.is_member() == (world.rank() % 3 == 1));
    CHECK(mesh.at("pp", -1) == mesh.at("pp", 2));
    CHECK(slice.at("tp", 1).ranks() == std::vector{4});
    CHECK_ERROR(mesh.at("pp", 3), "no index 3", "from 0 to 2");
    CHECK_ERROR(mesh.at("dp", 0), "no dim \"dp\"");

    const nn::Linear layer(3, 5);
    nn::parallelize(layer, slice["tp"], {{"", nn::ColumnWise{}}});
    nn::initialize(layer, slice);
    CHECK(layer.weight.stored().local().numel() == (world.rank() == 1   ? 9
                                                    : world.rank() == 4 ? 6
                                                                        : 0));
    CHECK(TwoStages({world, {{"pp", 2}, {"tp", 3}}}).second.weight.mesh().ranks() ==
          std::vector{3, 4, 5});
  });
}

RANKS_TEST("a model with stages runs forward and backward as it is, without a schedule") {
  const Tensor wanted = outcome_alone();
  on_ranks({2, 4}, [&](World& world) {
    for (const char* dims : {"pp=-1", "pp=2,tp=-1", "dp=-1,pp=2"}) {
      INFO(dims);
      CHECK(distance(outcome({world, parse_mesh_dims(dims)}, at_once), wanted) < 1e-5);
    }
  });
}

RANKS_TEST(
    "any schedule, placement of stages and division of the rows gives one device's gradients") {
  const Tensor wanted = outcome_alone();
  on_ranks({2, 3, 4, 6}, [&](World& world) {
    std::mt19937 dice(world.size());
    for (int round = 0; round < 12; ++round) {
      const int pp = world.size() % 2 == 1 || round % 3 == 0
                         ? std::min(world.size(), world.size() == 6 ? 3 : 4)
                         : 2;
      const DeviceMesh mesh(world, round % 2 == 0 ? std::vector<MeshDim>{{"pp", pp}, {"tp", -1}}
                                                  : std::vector<MeshDim>{{"dp", -1}, {"pp", pp}});
      std::vector<int> ranks = {0, 1 % pp, 2 % pp, 3 % pp};
      for (int i = 1; i < 4; ++i) std::swap(ranks[i], ranks[dice() % (i + 1)]);
      std::vector<int64_t> rows(1 + dice() % 5);
      for (int row = 0; row < 7; ++row) ++rows[dice() % rows.size()];
      const PipelineSchedule schedule = drawn_schedule(ranks, static_cast<int>(rows.size()), dice);
      INFO(to_string(mesh), "\n", draw(schedule));
      CHECK(distance(outcome(mesh, by_schedule(schedule, rows), {ranks}), wanted) < 1e-5);
    }
  });
}

TEST_CASE("micro-batches without rows, and a model without stages, give one device's gradients") {
  const Tensor wanted = outcome_alone();
  simulate(4, [&](World& world) {
    const std::vector<int64_t> rows = {0, 6, 0, 1, 0};
    CHECK(distance(outcome({world, {{"pp", 2}, {"dp", 2}}},
                           by_schedule(PipelineSchedule::zero_bubble(2, 5, 2), rows)),
                   wanted) < 1e-5);
    CHECK(distance(outcome({world, {{"dp", 2}, {"tp", 2}}},
                           by_schedule(PipelineSchedule::zero_bubble(1, 5), rows)),
                   wanted) < 1e-5);
  });
}

TEST_CASE("shapes may change between micro-batches, and a buffer changes once for each") {
  const auto run = [](const DeviceMesh& mesh, const PipelineSchedule& schedule) {
    const Branching model;
    if (schedule.stages() > 1) nn::place_stages(model, mesh["pp"], kFourStages);
    manual_seed(1);
    nn::initialize(model, mesh);
    const DTensor loss = nn::run_pipeline(model, schedule, 7, [&](const MicroBatch& part) {
      return mean(model(randn({part.rows, 1 + 3 * part.index, 5}, mesh)));
    });
    CHECK(model.counter.calls.stored().redistribute(mesh, {Replicate()}).item<double>() == 3);
    return loss.item<double>() +
           sum(model.first.weight.stored().grad()).redistribute(mesh, {Replicate()}).item<double>();
  };
  const double wanted = simulate(1, [&](World& world) {
    return run(DeviceMesh(world, {1}), PipelineSchedule::gpipe(1, 3));
  })[0];
  simulate(2, [&](World& world) {
    CHECK(run({world, {{"pp", 2}}}, PipelineSchedule::interleaved(2, 3, 2)) ==
          doctest::Approx(wanted));
  });
}

TEST_CASE(
    "a trace has the actions in the schedule's order, and weight gradients take the products") {
  const TemporaryFolder folder;
  simulate(2, [&](World& world) {
    const DeviceMesh mesh(world, {{"pp", 2}});
    const TwoStages model(mesh);
    const PipelineSchedule schedule = PipelineSchedule::zero_bubble(2, 3);
    const Trace trace;
    nn::run_pipeline(model, schedule, 3, [&](const MicroBatch& part) {
      const DTensor x = model.first(ones({part.rows, 3}, mesh));
      return sum(x * model.second(x));
    });
    REQUIRE(trace.actions().size() == 9);
    for (size_t i = 0; i < 9; ++i) {
      const Trace::Action& action = trace.actions()[i];
      CHECK(action.name == to_string(schedule.actions(world.rank())[i].kind));
      CHECK(action.micro_batch == schedule.actions(world.rank())[i].micro_batch);
      const auto is_product_inside = [&](const Trace::Op& op) {
        return op.name == "matmul" && op.started_at >= action.started_at &&
               op.done_at <= action.done_at;
      };
      CHECK(std::ranges::count_if(trace.ops(), is_product_inside) ==
            (world.rank() == 0 && action.name == "input gradient" ? 0 : 1));
    }
    // The stream that the second stage uses twice travels once.
    CHECK(trace.count("send") == 3);
    save_chrome_trace(world, folder / "trace.json", trace);
  });
  const nlohmann::json events =
      nlohmann::json::parse(read_file(folder / "trace.json"))["traceEvents"];
  CHECK(std::ranges::count_if(events, [](const nlohmann::json& event) {
          return event.value("cat", "") == "pipeline";
        }) == 18);
}

TEST_CASE("a rank that fails in a stage is named, with the stage and the micro-batch") {
  const auto fails_in_backward = [](const TwoStages& model, const DTensor& x,
                                    const MicroBatch& part) {
    const DTensor y = model.second(model.first(x));
    register_hook(y, [part](const DTensor&) {
      return part.index == 1 ? throw Error("out of luck") : DTensor();
    });
    return sum(y);
  };
  CHECK_ERROR(run_two_stages(fails_in_backward), "rank 1", "out of luck",
              "the backward of stage 1 for micro-batch 1");
}

TEST_CASE("what a pipeline cannot do is an error that says why") {
  using Part = const MicroBatch&;
  using Model = const TwoStages&;
  CHECK_ERROR(run_two_stages([](Model m, const DTensor& x, Part) { return m.second(m.first(x)); }),
              "shape [2, 3]", "one element");
  CHECK_ERROR(
      run_two_stages([](Model m, const DTensor& x, Part) { return sum(m.first(m.second(x))); }),
      "stage 1 is used in the earlier stage 0", "order of the forward pass");
  CHECK_ERROR(
      run_two_stages([](Model m, const DTensor& x, Part) { return sum(m.first(x)).detach(); }),
      "NoGrad");
  CHECK_ERROR(run_two_stages([](Model m, const DTensor& x, Part) {
                return sum(m.first(x)) * sum(m.first(x)).item<double>();
              }),
              "item", "run_pipeline");
  CHECK_ERROR(run_two_stages([](Model m, const DTensor& x, Part) {
                return sum(m.first(x).redistribute(x.mesh(), {Replicate()}));
              }),
              "busy with another stage");
  CHECK_ERROR(run_two_stages([](Model m, const DTensor& x, Part) {
                return sum(m.first(x.redistribute({Shard(0)})));
              }),
              "not replicated along \"pp\"");
  CHECK_ERROR(run_two_stages([](Model m, const DTensor& x, Part) {
                DTensor y = m.first(x);
                return sum(y += m.second(y));
              }),
              "add_", "x = x + y");
  CHECK_ERROR(run_two_stages([](Model m, const DTensor& x, Part) {
                return sum(m.first(x) * rand({3}, x.mesh()));
              }),
              "2 rows", "put the batch first");
  CHECK_ERROR(
      run_two_stages([calls = std::array<int64_t, 2>()](Model m, const DTensor& x, Part) mutable {
        return sum(m.second(m.first(ones({++calls[x.mesh().world().rank()], 3}, x.mesh()))));
      }),
      "an earlier call", "the same");

  simulate(2, [](World& world) {
    const DeviceMesh mesh(world, {{"pp", 2}});
    const TwoStages model(mesh);
    const auto loss = [&](const MicroBatch& part) {
      return sum(model.second(model.first(ones({part.rows, 3}, mesh))));
    };
    CHECK_ERROR(nn::run_pipeline(model, PipelineSchedule::gpipe(1, 2), 4, loss), "first.weight",
                "1 stages on 1 ranks");
    CHECK_ERROR(nn::run_pipeline(model, PipelineSchedule::gpipe(2, 2), {1, 2, 3}, loss),
                "2 micro-batches", "(1, 2, 3)");
    CHECK_ERROR(nn::run_pipeline(model, PipelineSchedule::gpipe(2, 2 + world.rank()), 4, loss),
                "differ in the schedule");
    CHECK_ERROR(nn::run_pipeline(nn::Linear(2, 2), PipelineSchedule::gpipe(2, 2), 4, loss),
                "place_stages");
    CHECK_ERROR((MicroBatch{1, 2, 2}.of(iota({3}))), "2 rows from row 2", "[3]");

    const Branching other;
    CHECK_ERROR(nn::place_stages(other, mesh, {{"first"}, {"lsat"}}), "\"lsat\" fits no module");
    CHECK_ERROR(nn::place_stages(other, mesh, {{"first"}, {"last"}}),
                "twice.weight is in no stage");
    CHECK_ERROR(nn::place_stages(other, mesh, {{"*"}}), "1 stages", "each rank a stage");
    CHECK_ERROR(nn::place_stages(other, mesh, kFourStages, {{0, 1, 2, 0}}), "(0, 1, 2, 0)");
    nn::place_stages(other, mesh, kFourStages);
    CHECK_ERROR(nn::place_stages(other, mesh, kFourStages), "in a stage already");
    CHECK_ERROR(nn::fully_shard(other, mesh), "after the other plans");
  });
}

TEST_CASE("what the function would keep, repeat or see in parts is refused") {
  using Part = const MicroBatch&;
  using Model = const TwoStages&;
  const auto with_kept = [](const std::function<DTensor(Model, const DTensor&, DTensor&)>& loss,
                            const std::function<DTensor(Model, const DeviceMesh&)>& before) {
    simulate(2, [&](World& world) {
      const DeviceMesh mesh(world, {{"pp", 2}});
      const TwoStages model(mesh);
      DTensor kept = before(model, mesh);
      nn::run_pipeline(model, PipelineSchedule::gpipe(2, 2), 4, [&](Part part) {
        return loss(model, ones({part.rows, 3}, mesh), kept);
      });
    });
  };
  const auto nothing = [](Model, const DeviceMesh&) { return DTensor(); };
  const auto whole = [](Model, const DeviceMesh& mesh) { return ones({3}, mesh); };
  const auto caches = [](Model m, const DTensor& x, DTensor& kept) {
    const DTensor y = m.first(x);
    if (!kept.defined()) kept = ones({3}, y.mesh());
    return sum(m.second(y * kept));
  };
  CHECK_ERROR(with_kept(caches, nothing), "stage 0 was kept", "before the step");
  CHECK_ERROR(with_kept(
                  [](Model m, const DTensor& x, DTensor& kept) {
                    kept += 1;
                    return sum(m.second(m.first(x)));
                  },
                  whole),
              "add_", "once for each call");
  CHECK_ERROR(with_kept(
                  [](Model m, const DTensor& x, DTensor& kept) {
                    return sum(m.second(m.first(x * kept.requires_grad())) * kept);
                  },
                  whole),
              "requires_grad() before the step");
  CHECK_ERROR(with_kept([](Model m, const DTensor& x,
                           DTensor& kept) { return sum(m.second(m.first(x) * kept)); },
                        [](Model m, const DeviceMesh&) { return tanh(m.first.bias.value()); }),
              "history from before");
  CHECK_ERROR(run_two_stages([](Model m, const DTensor& x, Part) {
                register_hook(x.requires_grad(), [](const DTensor& g) { return clamp(g, 0, 1); });
                return sum(m.second(m.first(x)) * x);
              }),
              "hook", "stages 0 and 1");
  CHECK_ERROR(run_two_stages([](Model m, const DTensor& x, Part) {
                return sum(grad(sum(m.first(x.requires_grad())), {x}, {.create_graph = true})[0]);
              }),
              "cannot leave its stage");
  CHECK_ERROR(run_two_stages([](Model m, const DTensor& x, Part) {
                const DTensor y = m.first(x);
                return sum(grad(sum(m.second(y)), {y}, {.create_graph = true})[0]);
              }),
              "cannot leave its stage");
  CHECK_ERROR(run_two_stages([](Model m, const DTensor& x, Part) {
                backward(sum(m.first(x)));
                return sum(m.first(x));
              }),
              "only return the loss");
  CHECK_ERROR(run_two_stages([](Model m, const DTensor& x, Part) {
                const DTensor y = m.first(x);
                return sum(m.second(y)) / y[y > 0].numel();
              }),
              "values of stage 0", "masked_fill");
  CHECK_ERROR(run_two_stages([](Model m, const DTensor& x, Part) {
                manual_seed(1);
                return sum(m.first(x));
              }),
              "seed before the step");
}

RANKS_TEST(
    "stages take masks, earlier results and new buffers, and clip where they train nothing") {
  const auto run = [](const DeviceMesh& mesh, const PipelineSchedule& schedule) {
    const CheckMode checking({.replicas = true});
    const Branching model;
    if (schedule.stages() > 1) nn::place_stages(model, mesh["pp"], kFourStages);
    manual_seed(1);
    nn::initialize(model, mesh);
    const DTensor input = randn({7, 3, 5}, mesh, rows_cut(mesh));
    const DTensor targets = model.first(input).detach();
    const DTensor chosen = sum(input, {2}) > 0;
    const DTensor loss = nn::run_pipeline(model, schedule, 7, [&](const MicroBatch& part) {
      model.counter.calls.set_value(model.counter.calls.value() * 2 + 1);
      const DTensor rows = (model.first(part.of(input)) * part.of(targets))[part.of(chosen)];
      return sum(model.last(rows) * part.of(input)[part.of(chosen)]) / (1 + rows.size(0));
    });
    const DTensor calls = model.counter.calls.stored().redistribute(mesh, Placements(mesh.ndim()));
    return Tensor::from(std::vector{loss.item<double>(), calls.item<double>(),
                                    nn::clip_grad_norm_(model.first.parameters(), 1)});
  };
  const Tensor wanted = simulate(1, [&](World& world) {
    return run(DeviceMesh(world, {1}), PipelineSchedule::gpipe(1, 3));
  })[0];
  on_ranks({2, 4}, [&](World& world) {
    CHECK(distance(run({world, {{"pp", 2}, {"dp", -1}}}, PipelineSchedule::interleaved(2, 3, 2)),
                   wanted) < 1e-5);
  });
}

}  // namespace
}  // namespace tessera::testing
