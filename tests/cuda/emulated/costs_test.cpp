// Counts of what takes time on a real GPU.

#include <algorithm>
#include <map>

#include "tessera/models/generation.h"

#include "tests/cuda/emulated/support.h"
#include "tests/cuda/training.h"
#include "tests/support/decoders.h"

namespace tessera::testing {
namespace {

// An activation has kLength, a prime, among its extents, and nothing else has.
constexpr int64_t kLength = 13;
constexpr int64_t kRows = 4;
constexpr int64_t kVocabulary = 44;

models::DecoderConfig llama(int64_t layers) {
  return {.vocabulary = kVocabulary,
          .layers = layers,
          .width = 72,
          .hidden = 200,
          .heads = 6,
          .kv_heads = 2,
          .depth = 16,
          .dropout = 0.1};
}

struct StepCosts {
  int64_t launches;
  int64_t host_waits;
  int64_t host_collectives;
  std::vector<int64_t> allocations;
};

int64_t collectives_started(const World& world) {
  std::map<std::vector<int>, int64_t> by_group;
  for (const FlightEntry& entry : world.flight_recorder().entries())
    by_group[entry.ranks] = entry.sequence;
  int64_t total = 0;
  for (const auto& [ranks, count] : by_group) total += ranks.size() > 1 ? count : 0;
  return total;
}

/// Of the second step, in bfloat16 with dropout, documents and clipping.
StepCosts step_costs(World& world, const std::vector<MeshDim>& dims, int64_t layers) {
  const models::Decoder model(llama(layers));
  models::Trainer training = start_training(model, {world, dims, {.device = Device::cuda}},
                                            {.clip = 0.1, .bfloat16 = true}, 7);
  std::vector<int64_t> ids(kRows * kLength);
  for (int64_t i = 0; i < std::ssize(ids); ++i) ids[i] = i / 5;
  const Tensor tokens = Tensor::from(ids, {kRows, kLength});
  const Batch batch{.tokens = tokens, .labels = tokens, .documents = tokens};
  const double first = training.step(batch).item<double>();
  emulation::take_allocations();
  const auto now = [&] {
    return StepCosts{controls.launches, controls.host_waits,
                     collectives_started(world) - controls.nccl_groups};
  };
  const StepCosts before = now();
  const DTensor loss = training.step(batch);
  const StepCosts after = now();
  StepCosts costs{after.launches - before.launches, after.host_waits - before.host_waits,
                  after.host_collectives - before.host_collectives, emulation::take_allocations()};
  CHECK_LT(loss.item<double>(), first);
  return costs;
}

bool has_cache() {
  const char* cache = std::getenv("TESSERA_CUDA_CACHE");
  return cache == nullptr || *cache != '0';
}

RANKS_TEST("a block takes few launches, and neither waits nor talks over the host") {
  on_ranks({4}, [](World& world) {
    if (!has_cache() || !has_nccl(world)) return;
    const auto launches_of_block = [&](const std::vector<MeshDim>& dims) {
      const StepCosts shallow = step_costs(world, dims, 2);
      const StepCosts deep = step_costs(world, dims, 3);
      CHECK_EQ(deep.host_waits, 0);
      CHECK_EQ(shallow.host_collectives, 1);
      CHECK_EQ(deep.host_collectives, 1);
      return std::pair(deep.launches - shallow.launches, deep.launches);
    };
    const auto [in_block, in_step] = launches_of_block({{"fsdp", 2}, {"tp", 2}});
    if (world.rank() == 0)
      MESSAGE("launches: ", in_block, " a block and ", in_step, " a step of three blocks");
    CHECK_LE(in_block, 60);
    const auto on_two = launches_of_block({{"idle", 2}, {"fsdp", 2}});
    const auto on_four = launches_of_block({{"fsdp", 4}});
    CHECK_LE(on_four.first, on_two.first);
    CHECK_LE(on_four.second, on_two.second);
  });
}

// Without the cache, each tensor is an allocation of its exact size.
RANKS_TEST("outside the loss, a step makes no float32 copy of a half activation") {
  on_ranks({1, 4}, [](World& world) {
    if (has_cache() || (world.size() > 1 && !has_nccl(world))) return;
    const int parts = world.size() == 1 ? 1 : 2;
    const std::vector<int64_t> sizes =
        step_costs(world, {{"fsdp", parts}, {"tp", parts}}, 1).allocations;
    const int64_t tokens = kRows / parts * kLength;
    // A token has so many halves in the residual stream, the queries, the keys and the hidden
    // layer.
    const Shape widths = {72, 96 / parts, 32 / parts, 200 / parts};
    int64_t halves = 0;
    for (const int64_t width : widths) {
      INFO("width ", width);
      halves += std::ranges::count(sizes, 2 * tokens * width);
      CHECK_EQ(std::ranges::count(sizes, 4 * tokens * width), 0);
    }
    CHECK_GT(halves, 20);
    CHECK_GT(std::ranges::count(sizes, 4 * tokens * kVocabulary / parts), 0);
  });
}

TEST_CASE("a decoded token allocates nothing of a weight's size") {
  const Setting exact("TESSERA_CUDA_CACHE", "0");
  simulate(1, [](World& world) {
    const DeviceMesh mesh(world, {1}, {.device = Device::cuda});
    const models::Decoder model(llama(1));
    model.train(false);
    int64_t smallest = INT64_MAX;
    for (const nn::NamedParameter& named : model.named_parameters()) {
      named.parameter.set_value(
          randn(named.parameter.shape(), mesh, {}, {.dtype = DType::bfloat16}));
      if (named.parameter.shape().size() == 2)
        smallest = std::min(smallest, 2 * numel(named.parameter.shape()));
    }
    models::Generator decoder(model);
    decoder.feed({{1, 2, 3}});
    emulation::take_allocations();
    const int64_t products = growth(controls.tensor_core_products,
                                    [&] { models::choose_tokens(decoder.feed({{4}}).squeeze(1)); });
    CHECK_GT(products, 0);
    // A float32 row, too, meets the halves as they are.
    linear(ones({1, 72}, mesh), model.parameters().back());
    CHECK_LT(std::ranges::max(emulation::take_allocations()), smallest / 4);
  });
}

TEST_CASE("a number as an operand, a norm, a mask and clipping take the launches that they must") {
  simulate(1, [](World& world) {
    const DeviceMesh mesh(world, {1}, {.device = Device::cuda});
    const DTensor x = randn({1, 2, 9, 8}, mesh, {}, {.dtype = DType::bfloat16});
    const auto launches = [](const std::function<void()>& work) {
      return growth(controls.launches, work);
    };
    CHECK_EQ(launches([&] { (void)(x * 0.3); }), 1);
    const DTensor weight = ones({8}, mesh);
    CHECK_EQ(launches([&] { rms_norm(x, weight); }), 1);
    attention(x, x, x);
    const AttentionOptions masked{.documents = zeros({1, 9}, mesh, {}, {.dtype = DType::int64})};
    CHECK_EQ(launches([&] { attention(x, x, x, masked); }), 2);
    CHECK_EQ(launches([&] { attention(x, x, x, masked); }), 1);
    const auto clipping = [&](size_t count) {
      std::vector<DTensor> leaves;
      while (leaves.size() < count)
        backward(sum(square(leaves.emplace_back(ones({3}, mesh).requires_grad()))));
      return launches([&] { nn::clip_grad_norm_async_(leaves, 1); });
    };
    CHECK_EQ(clipping(90), clipping(2));
    CHECK_LE(clipping(2), 10);
  });
}

}  // namespace
}  // namespace tessera::testing
