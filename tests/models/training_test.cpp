#include "tessera/models/training.h"

#include "tessera/models/detail/decoder_block.h"
#include "tessera/models/generation.h"
#include "tessera/tessera.h"

#include "tests/support/decoders.h"
#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

using namespace models;

/// 9/3 heads and an odd vocabulary.
struct TrainingOptions {
  double dropout = 0;
  bool recompute = false;
};

DecoderConfig llama(const TrainingOptions& training = {.dropout = 0.1}) {
  return {.vocabulary = 37,
          .layers = 2,
          .width = 18,
          .hidden = 23,
          .heads = 9,
          .kv_heads = 3,
          .tied = true,
          .dropout = training.dropout,
          .recompute = training.recompute};
}

DecoderConfig gpt2() {
  DecoderConfig config = gpt2_config(37, 11, 2, 15, 5);
  config.dropout = 0.1;
  return config;
}

/// Two rows of an odd length, with more labels ignored in one than in the other.
Batch batch_of(int64_t step) {
  std::vector<int64_t> tokens;
  std::vector<int64_t> labels;
  for (int64_t i = 0; i < 22; ++i) {
    tokens.push_back((i * 5 + step) % 37);
    labels.push_back(i < 4 || i % 7 == step % 7 ? -100 : (tokens.back() + 5) % 37);
  }
  return {.tokens = Tensor::from(tokens, {2, 11}), .labels = Tensor::from(labels, {2, 11})};
}

Tensor losses(const DecoderConfig& config, const DeviceMesh& mesh, StepOptions options = {},
              int steps = 20) {
  options.lr = 3e-3;
  options.clip = 0.5;
  const models::Decoder model(config);
  models::Trainer training = start_training(model, mesh, options, 7);
  std::vector<double> all;
  for (int step = 1; step <= steps; ++step)
    all.push_back(training.step(batch_of(step)).item<double>());
  return Tensor::from(all);
}

Tensor alone(const DecoderConfig& config, const StepOptions& options = {}, int steps = 20) {
  return simulate(
      1, [&](World& world) { return losses(config, DeviceMesh(world, {1}), options, steps); })[0];
}

RANKS_TEST("twenty steps with dropout, clipping and ignored labels match one rank") {
  const Tensor wanted = alone(llama());
  CHECK(wanted.to_vector<double>().back() < wanted.to_vector<double>().front() - 0.3);
  on_ranks({8}, [&](World& world) {
    CHECK(distance(losses(llama(), {world, {{"fsdp", 2}, {"cp", 2}, {"tp", 2}}}), wanted) < 1e-4);
  });
  on_ranks({6}, [&](World& world) {
    CHECK(distance(losses(llama(), {world, {{"dp", 3}, {"tp", 2}}}), wanted) < 1e-4);
  });
  on_ranks({3}, [&](World& world) {
    CHECK(distance(losses(llama(), {world, {{"fsdp", 3}}}), wanted) < 1e-4);
  });
}

RANKS_TEST("sequence parallelism, hybrid sharding and recomputation change no loss") {
  const Tensor of_llama = alone(llama(), {}, 5);
  const Tensor of_gpt2 = alone(gpt2(), {}, 5);
  on_ranks({4, 8}, [&](World& world) {
    for (const char* dims : {"tp=2,fsdp=-1", "dp=2,fsdp=-1", "cp=-1,tp=2", "fsdp=2,cp=-1,tp=2"}) {
      INFO(dims);
      const DeviceMesh mesh(world, parse_mesh_dims(dims));
      CHECK(distance(losses(llama({.dropout = 0.1, .recompute = true}), mesh,
                            {.sequence_parallel = true}, 5),
                     of_llama) < 1e-4);
      CHECK(distance(losses(gpt2(), mesh, {.sequence_parallel = true}, 5), of_gpt2) < 1e-4);
    }
  });
}

TEST_CASE("bfloat16 follows float32 loosely, and fully sharded weights travel in it") {
  const Tensor exact = alone(llama());
  CHECK(distance(alone(llama(), {.bfloat16 = true}), exact) > 1e-5);
  simulate(4, [&](World& world) {
    const auto bytes = [&](bool bfloat16) {
      const Trace trace;
      CHECK(distance(losses(llama(), {world, {{"fsdp", 2}, {"tp", 2}}}, {.bfloat16 = bfloat16}),
                     exact) < 0.02);
      std::map<std::string, int64_t> by_name;
      for (const Trace::Collective& collective : trace.collectives()) {
        by_name[collective.name] += collective.received_bytes;
      }
      return by_name;
    };
    auto narrow = bytes(true);
    auto wide = bytes(false);
    CHECK(2 * narrow["all_gather"] == wide["all_gather"]);
    CHECK(narrow["reduce_scatter"] == wide["reduce_scatter"]);
  });
}

TEST_CASE("a sequence-parallel block makes two all-gathers and two reduce-scatters forward") {
  for (const int ranks : {2, 3, 4}) {
    simulate(ranks, [](World& world) {
      const DeviceMesh mesh(world, {{"tp", -1}});
      const DecoderConfig config = llama();
      const models::Decoder model(config);
      nn::parallelize(model, mesh, tensor_parallel_plan(config));
      nn::parallelize(model, mesh, sequence_parallel_plan(config));
      nn::initialize(model, mesh);
      const detail::Rotation rotate(config.rope, config.depth, arange(11, mesh));
      const DTensor x = randn({2, 11, 18}, mesh, {Shard(1)}).requires_grad();
      const Trace trace;
      CHECK(model.block(0)(x, rotate).layout() == x.layout());
      CHECK(trace.collective_names() == std::vector<std::string>{"all_gather", "reduce_scatter",
                                                                 "all_gather", "reduce_scatter"});
    });
  }
}

TEST_CASE("with fsdp=8 a rank holds its eighth, two gathered units and two units' gradients") {
  const DecoderConfig config{
      .vocabulary = 257, .layers = 6, .width = 384, .hidden = 1000, .heads = 6, .kv_heads = 2};
  simulate(8, [&](World& world) {
    const models::Decoder model(config);
    models::Trainer training = start_training(model, {world, {{"fsdp", 8}}}, {.clip = 1}, 0);
    for (int step = 0; step < 2; ++step) {
      training.step(next_token_batch(iota({8, 2}, DType::int64)));
    }
    int64_t whole = 0;
    int64_t unit = 0;
    for (const nn::NamedParameter& named : model.named_parameters()) {
      whole += 4 * numel(named.parameter.shape());
      if (named.name.starts_with("model.layers.0.")) unit += 4 * numel(named.parameter.shape());
    }
    // Weights, gradients and two moments. The peak has the activations and all staging in it too.
    CHECK(memory_stats().peak_bytes <= 4 * whole / 8 + 4 * unit);
  });
}

TEST_CASE("top-k and top-p draw only from the likeliest tokens, alike on every mesh") {
  const auto drawn = [](int ranks, const Sampling& sampling) {
    return simulate(ranks, [&](World& world) {
      const DeviceMesh mesh(world, {-1});
      const Tensor p = Tensor::from<float>({0.05, 0.3, 0.1, 0.4, 0.15}, {1, 5});
      const DTensor logits = log(distribute_tensor(p, mesh, {Shard(1)}));
      std::vector<int> counts(5);
      for (int i = 0; i < 200; ++i) ++counts[choose_tokens(logits, sampling)[0]];
      return counts;
    })[0];
  };
  const auto seen = [&](const Sampling& sampling) {
    std::vector<int> counts = drawn(3, sampling);
    CHECK(counts == drawn(1, sampling));
    for (int& count : counts) count = std::min(count, 1);
    return counts;
  };
  CHECK(seen({.temperature = 1}) == std::vector{1, 1, 1, 1, 1});
  CHECK(seen({.temperature = 1e-30}) == std::vector{0, 0, 0, 1, 0});
  CHECK(seen({.temperature = 1, .top_k = 3}) == std::vector{0, 1, 0, 1, 1});
  CHECK(seen({.temperature = 1, .top_p = 0.5}) == std::vector{0, 1, 0, 1, 0});
  CHECK(seen({.temperature = 1, .top_k = 2, .top_p = 0.5}) == std::vector{0, 0, 0, 1, 0});
}

}  // namespace
}  // namespace tessera::testing
