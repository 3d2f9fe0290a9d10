#include "tessera/models/generation.h"
#include "tessera/tessera.h"

#include "tests/support/decoders.h"
#include "tests/support/files.h"
#include "tests/support/pipelines.h"
#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

using namespace models;

/// The whole batch at once, by a plain backward and without the pipeline's executor.
Tensor plain_losses(const DecoderConfig& config, int steps) {
  return simulate(1, [&](World& world) {
    const DeviceMesh mesh(world, {1});
    const Decoder model(config);
    manual_seed(7);
    nn::initialize(model, mesh);
    nn::AdamW optimizer(model.parameters(), {.lr = 3e-3});
    std::vector<double> all;
    for (int step = 1; step <= steps; ++step) {
      const PlacedBatch batch = place_batch(seven_rows(step), mesh, {});
      const DTensor loss = cross_entropy(flatten(model(batch.tokens), 0, 1), flatten(batch.labels),
                                         {.ignore_index = kNoLabel});
      backward(loss);
      nn::clip_grad_norm_(model.parameters(), 0.5);
      optimizer.step();
      optimizer.zero_grad();
      all.push_back(loss.item<double>());
    }
    return Tensor::from(all);
  })[0];
}

void check_every_schedule(World& world, const char* dims, const Tensor& wanted,
                          std::initializer_list<int> counts) {
  const DeviceMesh mesh(world, parse_mesh_dims(dims));
  for (const char* schedule : kScheduleNames) {
    for (const int count : counts) {
      INFO(dims, " ", schedule, " ", count);
      CHECK(distance(StagedTraining{schedule, count, static_cast<int>(wanted.numel())}.losses(mesh),
                     wanted) < 1e-4);
    }
  }
}

void check_seeded_orders(int steps, std::initializer_list<int> on_six,
                         std::initializer_list<int> on_eight) {
  const Tensor wanted = plain_losses(seven_layers(), steps);
  simulate(6, [&](World& world) { check_every_schedule(world, "pp=3,tp=2", wanted, on_six); },
           {Schedule::seeded, 1, 2});
  simulate(8,
           [&](World& world) { check_every_schedule(world, "pp=2,fsdp=2,cp=2", wanted, on_eight); },
           {Schedule::seeded, 2, 3});
}

// These two take a minute each, so `./run test --long` runs them.
TEST_CASE("twenty steps with dropout, clipping, tied weights and ignored labels match one rank" *
          doctest::test_suite("ranks") * doctest::skip()) {
  const Tensor wanted = plain_losses(seven_layers(), 20);
  CHECK(wanted.to_vector<double>().back() < wanted.to_vector<double>().front() - 0.1);
  on_ranks({6}, [&](World& world) { check_every_schedule(world, "pp=3,tp=2", wanted, {2, 5}); });
  on_ranks({8}, [&](World& world) {
    check_every_schedule(world, "pp=2,fsdp=2,cp=2", wanted, {2, 5});
  });
}

TEST_CASE("twenty steps match one rank in seeded orders of the ranks" * doctest::skip()) {
  check_seeded_orders(20, {2, 5}, {2, 5});
}

TEST_CASE("two steps match one rank in seeded orders of the ranks") {
  check_seeded_orders(2, {5}, {2});
}

RANKS_TEST("two steps match one rank with fewer micro-batches than stages") {
  const Tensor wanted = plain_losses(seven_layers(), 2);
  on_ranks({6}, [&](World& world) { check_every_schedule(world, "pp=3,tp=2", wanted, {2}); });
}

RANKS_TEST(
    "stages go with recomputation, sequence parallelism, regathering and a sharded optimizer") {
  DecoderConfig gpt2 = gpt2_config(37, 11, 2, 12, 3);
  gpt2.dropout = 0.1;
  DecoderConfig llama = seven_layers();
  llama.layers = 3;
  for (const DecoderConfig& config : {llama, gpt2}) {
    const Tensor wanted = plain_losses(config, 2);
    on_ranks({4}, [&](World& world) {
      int turn = 0;
      for (const char* dims : {"pp=2,tp=2", "fsdp=2,pp=2", "pp=2,dp=2", "pp=4", "cp=2,pp=2",
                               "dp=2,fsdp=2", "dp=2,cp=2", "pp=1,tp=4"}) {
        for (const char* schedule : {"interleaved", "zero-bubble"}) {
          INFO(config.model_type, " ", dims, " ", schedule);
          ++turn;
          StagedTraining training{schedule,
                                  3,
                                  2,
                                  {.sequence_parallel = true,
                                   .shard_optimizer = turn % 4 != 0,
                                   .stages_per_rank = 1 + turn % 3},
                                  {.regather = turn % 3 == 0},
                                  config};
          training.config.recompute = turn % 5 != 0;
          training.config.recompute_every = 1 + turn % 3 / 2;
          training.config.recompute_cheap_ops_only = turn % 2 == 1;
          CHECK(distance(training.losses({world, parse_mesh_dims(dims)}), wanted) < 1e-4);
        }
      }
    });
  }
}

TEST_CASE("a pipeline in bfloat16 has the losses of one rank in bfloat16") {
  const StagedTraining training{"zero-bubble", 3, 4, {.bfloat16 = true, .shard_optimizer = true}};
  const Tensor wanted =
      simulate(1, [&](World& world) { return training.losses(DeviceMesh(world, {1})); })[0];
  CHECK(distance(wanted, plain_losses(seven_layers(), 4)) > 1e-6);
  simulate(8, [&](World& world) {
    CHECK(distance(training.losses({world, {{"pp", 2}, {"dp", 2}, {"fsdp", 2}}}), wanted) < 5e-3);
  });
}

TEST_CASE(
    "weights are gathered and gradients reduced once in a step, unless regathering is asked for") {
  simulate(4, [](World& world) {
    const auto counts = [&](const char* dims, int micro_batches, bool regather) {
      const Trace trace;
      StagedTraining training{"1f1b", micro_batches, 2, {.shard_optimizer = true}, {regather}};
      training.config.layers = 2;
      training.losses({world, parse_mesh_dims(dims)});
      return std::vector{trace.count("all_gather"), trace.count("reduce_scatter")};
    };
    for (const char* dims : {"pp=2,fsdp=2", "pp=2,dp=2", "dp=4"}) {
      CHECK(counts(dims, 2, false)[0] > 0);
      CHECK(counts(dims, 5, false) == counts(dims, 2, false));
    }
    CHECK(counts("pp=2,fsdp=2", 5, true)[0] > 4 * counts("pp=2,fsdp=2", 5, false)[0]);
    CHECK(counts("pp=2,fsdp=2", 5, true)[1] > 4 * counts("pp=2,fsdp=2", 5, false)[1]);
  });
}

TEST_CASE("the savings show in a dry run's peak, and the schedules hold what their formulas say") {
  const auto report = [](const char* dims, StagedTraining training, int64_t length) {
    return dry_run(4, [&](World& world) {
      const DeviceMesh mesh(world, parse_mesh_dims(dims));
      const Decoder model(training.config);
      shard(model, mesh, training.sharding);
      nn::initialize(model, mesh);
      Trainer(model, {.micro_batches = training.micro_batches, .schedule = training.schedule})
          .step(next_token_batch(
              Tensor::empty({4 * training.micro_batches, length + 1}, DType::int64, Device::meta)));
    });
  };
  StagedTraining training{
      .config = {.vocabulary = 64, .layers = 16, .width = 256, .hidden = 704, .heads = 4}};
  const DryRunReport plain = report("dp=4", training, 2048);
  training.sharding.shard_optimizer = true;
  CHECK(4 * report("dp=4", training, 2048).peak.optimizer == plain.peak.optimizer);

  training.config.recompute = true;
  const DryRunReport all = report("dp=4", training, 2048);
  training.config.recompute_every = 2;
  const DryRunReport half = report("dp=4", training, 2048);
  training.config.recompute_every = 1;
  training.config.recompute_cheap_ops_only = true;
  const DryRunReport cheap = report("dp=4", training, 2048);
  CHECK(all.peak.activations < half.peak.activations);
  CHECK(half.peak.activations < 0.65 * static_cast<double>(plain.peak.activations));
  CHECK(2 * (half.step.flops - plain.step.flops) ==
        doctest::Approx(all.step.flops - plain.step.flops));
  CHECK(cheap.step.flops == plain.step.flops);
  CHECK(cheap.peak.activations < 0.8 * static_cast<double>(plain.peak.activations));

  training = {.config = {.vocabulary = 64, .layers = 16, .width = 256, .hidden = 704, .heads = 4}};
  const auto held = [&](const char* schedule, int64_t micro_batches) {
    training.schedule = schedule;
    training.micro_batches = micro_batches;
    return static_cast<double>(report("pp=4", training, 2048).peak.activations);
  };
  const double one = held("gpipe", 1);
  CHECK(held("gpipe", 12) / one == doctest::Approx(12).epsilon(0.1));
  CHECK(held("1f1b", 12) / one == doctest::Approx(4).epsilon(0.1));
  CHECK(held("zero-bubble", 12) / one == doctest::Approx(4).epsilon(0.15));
  const DryRunReport piped = report("pp=4", training, 2048);
  CHECK(piped.by_mesh_dim.at("pp").waiting_seconds / piped.step.seconds() ==
        doctest::Approx(3.0 / 39).epsilon(0.02));
}

TEST_CASE("a run saved on pp=3 resumes on fsdp=2, and the other way round") {
  const std::vector<double> wanted = plain_losses(seven_layers(), 6).to_vector<double>();
  const TemporaryFolder folder;
  int64_t done = 0;
  for (const auto& [ranks, dims] : {std::pair{3, "pp=3"}, {2, "fsdp=2"}, {4, "pp=2,dp=2"}}) {
    simulate(ranks, [&, dims = dims](World& world) {
      const DeviceMesh mesh(world, parse_mesh_dims(dims));
      const Decoder model(seven_layers());
      shard(model, mesh, {.shard_optimizer = true, .stages_per_rank = 2});
      manual_seed(done == 0 ? 7 : 99);
      nn::initialize(model, mesh);
      Trainer trainer(model, {3e-3, 0.5, 3});
      CheckpointState state;
      state.add("model", model);
      state.add("optimizer", trainer.optimizer(), model);
      if (done > 0) load_checkpoint(world, folder / "run", state);
      for (int64_t step = done + 1; step <= done + 2; ++step) {
        CHECK(trainer.step(seven_rows(step)).item<double>() ==
              doctest::Approx(wanted[step - 1]).epsilon(1e-5));
      }
      save_checkpoint(world, folder / "run", state);
    });
    done += 2;
  }
}

RANKS_TEST("evaluation and generation over stages give what one rank does") {
  const auto results = [](const DeviceMesh& mesh, int stages_per_rank) {
    const Decoder model(seven_layers());
    shard(model, mesh, {.stages_per_rank = stages_per_rank});
    manual_seed(3);
    nn::initialize(model, mesh);
    Evaluation evaluation;
    evaluation.add(model, seven_rows(1), 3);
    std::vector<double> all = {evaluation.loss()};
    Generator generator(model, {.temperature = 1, .repetition_penalty = 1.2});
    generator.feed({{1, 2, 3}, {4}});
    for (int i = 0; i < 5; ++i) {
      for (const int64_t token : generator.next()) all.push_back(static_cast<double>(token));
    }
    return Tensor::from(all);
  };
  const Tensor wanted =
      simulate(1, [&](World& world) { return results(DeviceMesh(world, {1}), 1); })[0];
  on_ranks({2, 4}, [&](World& world) {
    CHECK(distance(results({world, {{"pp", 2}, {"tp", -1}}}, 1), wanted) < 1e-5);
    CHECK(distance(results({world, {{"fsdp", -1}, {"pp", 2}}}, 3), wanted) < 1e-5);
  });
}

TEST_CASE("the balanced plan gives the stage with a large head fewer blocks") {
  DecoderConfig config{.vocabulary = 128, .layers = 8, .width = 1024, .hidden = 2816, .heads = 8};
  const auto blocks = [&] {
    std::vector<int64_t> counts;
    for (const std::vector<std::string>& stage : stage_plan(config, 2)) {
      counts.push_back(std::ranges::count_if(
          stage, [](const std::string& name) { return name.starts_with("model.layers."); }));
    }
    return counts;
  };
  CHECK(blocks() == std::vector<int64_t>{4, 4});
  config.vocabulary = 32000;
  CHECK(blocks() == std::vector<int64_t>{5, 3});
}

}  // namespace
}  // namespace tessera::testing
