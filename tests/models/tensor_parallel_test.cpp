#include <algorithm>

#include "tessera/autograd/backward.h"
#include "tessera/inspect/trace.h"
#include "tessera/models/detail/decoder_block.h"
#include "tessera/models/plans.h"
#include "tessera/ops/ops.h"

#include "tests/support/decoders.h"
#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

using namespace models;
using Names = std::vector<std::string>;

constexpr int64_t kWidth = 12;
const Names kTwoAllReduces = {"all_reduce", "all_reduce"};

DecoderConfig llama(int64_t kv_heads, int64_t layers = 1, bool biases = false) {
  return {.vocabulary = 13,
          .layers = layers,
          .width = kWidth,
          .hidden = 17,
          .heads = 6,
          .kv_heads = kv_heads,
          .attention_bias = biases,
          .mlp_bias = biases};
}

DecoderConfig gpt2(int64_t heads, int64_t layers = 1) {
  return gpt2_config(13, 8, layers, kWidth, heads);
}

void prepare(const nn::Module& model, const DecoderConfig& config, const DeviceMesh& mesh) {
  nn::parallelize(model, mesh["tp"], tensor_parallel_plan(config));
  manual_seed(3);
  nn::initialize(model, mesh);
}

/// The collectives among the ranks of `group`, or among all others.
Names names(const Trace& trace, const DeviceMesh& group, bool among = true) {
  Names found;
  for (const Trace::Collective& collective : trace.collectives()) {
    if ((collective.ranks == group.ranks()) == among) found.push_back(collective.name);
  }
  return found;
}

/// `mesh` is (dp, tp).
void check_block(const DeviceMesh& mesh, const std::function<DTensor(const DTensor&)>& block) {
  const Placements by_rows = {Shard(0), Replicate()};
  const DTensor x = randn({3, 5, kWidth}, mesh, by_rows).requires_grad();
  const DTensor upstream = randn_like(x);
  Trace trace;
  // The last sum is pending until something needs it, as the next block's norm would.
  const DTensor y = block(x).redistribute(by_rows);
  CHECK_EQ(trace.collective_names(), kTwoAllReduces);
  CHECK_EQ(names(trace, mesh["tp"]), kTwoAllReduces);

  trace.clear();
  backward(y, {.grad = upstream});
  CHECK_EQ(names(trace, mesh["tp"]), kTwoAllReduces);
  // All that remains is to sum the weights' gradients over the batch.
  const Names others = names(trace, mesh["tp"], false);
  CHECK_EQ(others, names(trace, mesh["dp"]));
  CHECK_EQ(others, Names(others.size(), "all_reduce"));
  CHECK_EQ(others.empty(), mesh.size("dp") == 1);
}

void check_blocks(const DeviceMesh& mesh) {
  for (const DecoderConfig& config : {llama(6), llama(3), llama(1), llama(2, 1, true)}) {
    INFO("Llama with key heads: ", config.kv_heads);
    const models::Decoder model(config);
    prepare(model, config, mesh);
    const detail::Rotation rotate(config.rope, config.depth, arange(5, mesh));
    check_block(mesh, [&](const DTensor& x) { return model.block(0)(x, rotate); });
  }
  for (const DecoderConfig& config : {gpt2(4), gpt2(3), gpt2(1)}) {
    INFO("GPT-2 with heads: ", config.heads);
    const models::Decoder model(config);
    prepare(model, config, mesh);
    check_block(mesh, [&](const DTensor& x) { return model.block(0)(x, {}); });
  }
}

RANKS_TEST("a tensor-parallel block makes two all-reduces forward, two backward and nothing else") {
  on_ranks({2, 3, 4, 5}, [](World& world) {
    check_blocks(DeviceMesh(world, {{"dp", 1}, {"tp", -1}}));
  });
}

RANKS_TEST("data parallelism adds to a block only the sums of its weights' gradients") {
  on_ranks({4, 6}, [](World& world) { check_blocks(DeviceMesh(world, {{"dp", 2}, {"tp", -1}})); });
}

struct Step {
  Names forward;
  Names backward;
  std::vector<Tensor> gradients;
};

Step step_of(const DecoderConfig& config, const DeviceMesh& mesh) {
  const Decoder model(config);
  prepare(model, config, mesh);
  const DTensor tokens = randint(0, config.vocabulary, {3, 5}, mesh, {Shard(0), Replicate()});
  const DTensor targets = randint_like(tokens, 0, config.vocabulary);
  Step step;
  Trace trace;
  const auto take = [&](Names& taken) {
    taken = names(trace, mesh["dp"], false);
    std::ranges::sort(taken);
    trace.clear();
  };
  const DTensor loss = cross_entropy(flatten(model(tokens), 0, 1), flatten(targets));
  take(step.forward);
  backward(loss);
  take(step.backward);
  for (const DTensor& weight : model.parameters()) {
    step.gradients.push_back(weight.grad().full_tensor().local());
  }
  return step;
}

void check_added_layers(const Step& one, const Step& three) {
  const auto with_four_more = [](Names all) {
    all.insert(all.end(), 4, "all_reduce");
    std::ranges::sort(all);
    return all;
  };
  CHECK_EQ(three.forward, with_four_more(one.forward));
  CHECK_EQ(three.backward, with_four_more(one.backward));
}

DeviceMesh training_mesh(const World& world) {
  return {world, {{"dp", world.size() == 6 ? 2 : 1}, {"tp", -1}}};
}

RANKS_TEST("each further layer of a model adds two all-reduces forward and two backward") {
  on_ranks({2, 4, 6}, [](World& world) {
    const DeviceMesh mesh = training_mesh(world);
    for (const int64_t heads : {3, 1}) {
      check_added_layers(step_of(llama(heads, 1), mesh), step_of(llama(heads, 3), mesh));
      check_added_layers(step_of(gpt2(heads, 1), mesh), step_of(gpt2(heads, 3), mesh));
    }
  });
}

void check_gradients(const Step& sharded, const Step& alone) {
  REQUIRE_EQ(sharded.gradients.size(), alone.gradients.size());
  for (size_t i = 0; i < alone.gradients.size(); ++i) {
    CHECK_LT(distance(sharded.gradients[i], alone.gradients[i]), 1e-5);
  }
}

RANKS_TEST("a sharded model has the gradients of one rank") {
  on_ranks({2, 4, 6}, [](World& world) {
    const DeviceMesh mesh = training_mesh(world);
    const DeviceMesh own(world, {{"dp", 1}, {"tp", 1}}, {.ranks = {world.rank()}});
    const DecoderConfig config = llama(2, 2, true);
    check_gradients(step_of(config, mesh), step_of(config, own));
    check_gradients(step_of(gpt2(3, 2), mesh), step_of(gpt2(3, 2), own));
  });
}

}  // namespace
}  // namespace tessera::testing
