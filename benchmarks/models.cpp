// Training and decoding with a Llama.

#include "tessera/models/plan_search.h"
#include "tessera/models/plans.h"
#include "tessera/models/training.h"
#include "tessera/tessera.h"

#include "benchmarks/workloads.h"

namespace tessera::benchmarks {

using namespace models;

namespace {

/// The weights that each token is multiplied with: all but the embedding and the norms.
int64_t multiplied_weights(const DecoderConfig& c) {
  return c.width *
         (c.layers * (2 * (c.heads + c.kv_heads) * c.depth + 3 * c.hidden) + c.vocabulary);
}

/// Along a mesh dim of this name, the plan is searched for.
constexpr std::string_view kSearched = "auto";

auto training_step(const char* cut_by, const DecoderConfig& config, int64_t rows, int64_t length,
                   const TrainerOptions& options = {.lr = 1e-4},
                   const ShardOptions& sharding = {}) {
  return [=](const Bench& bench) -> Result {
    const DeviceMesh mesh = bench.mesh({{cut_by, -1}});
    const models::Decoder model(config);
    ShardOptions cuts = sharding;
    cuts.length = length;
    manual_seed(0);
    const Batch batch = next_token_batch(
        randint(0, config.vocabulary, {rows, length + 1}, mesh).local().to(Device::cpu));
    if (cut_by == kSearched) cuts.searched = find_plan(model, batch, mesh, options);
    shard(model, mesh, cuts);
    nn::initialize(model, mesh);
    Trainer training(model, options);
    const int64_t for_each_token =
        6 * multiplied_weights(config) + 7 * config.layers * config.heads * config.depth * length;
    return {bench.median_seconds([&] { training.step(batch).item<double>(); }, 1, 3),
            static_cast<double>(for_each_token * rows * length)};
  };
}

/// With uint8, the weights are quantised.
void place_for_inference(const Decoder& model, const DeviceMesh& mesh, DType dtype) {
  if (dtype == DType::uint8) nn::quantize(model);
  nn::parallelize(model, mesh, tensor_parallel_plan(model.config()));
  for (const nn::NamedParameter& named : model.named_parameters()) {
    const nn::Parameter& weight = named.parameter;
    weight.place_by_default(mesh);
    weight.set_value(to(nn::uniform(0.03)(weight.shape(), mesh, weight.placements()),
                        is_floating(dtype) ? dtype : DType::float32));
  }
}

auto prefilling(const DecoderConfig& config, int64_t length) {
  return [=](const Bench& bench) -> Result {
    const DeviceMesh mesh = bench.mesh({{"tp", -1}});
    const models::Decoder model(config);
    place_for_inference(model, mesh, DType::float32);
    const NoGrad inference;
    const DTensor tokens = randint(0, config.vocabulary, {1, length}, mesh);
    const auto prefill = [&] {
      KvCache cache;
      argmax(model(tokens, {.cache = &cache, .last_token_only = true})).item<int64_t>();
    };
    // The head and the last block's MLP see only one token.
    const int64_t once = config.width * (config.vocabulary + 3 * config.hidden);
    const int64_t for_each_token = 2 * (multiplied_weights(config) - once) +
                                   2 * config.layers * config.heads * config.depth * length;
    return {bench.median_seconds(prefill, 1, 3),
            static_cast<double>(for_each_token * length + 2 * once)};
  };
}

auto decoding(const DecoderConfig& config, int64_t position, DType dtype = DType::float32) {
  return [=](const Bench& bench) -> Result {
    const DeviceMesh mesh = bench.mesh({{"tp", -1}});
    const models::Decoder model(config);
    place_for_inference(model, mesh, dtype);
    const DType floats = is_floating(dtype) ? dtype : DType::float32;
    const NoGrad inference;
    KvCache cache;
    model.features(randint(0, config.vocabulary, {1, position}, mesh), {.cache = &cache});
    const DTensor token = full({1, 1}, 1, mesh);
    const auto next_token = [&] {
      cache.length = position;
      argmax(model(token, {.cache = &cache})).item<int64_t>();
    };
    const int64_t cached = 2 * config.layers * config.kv_heads * config.depth * position;
    return {bench.median_seconds(next_token, 5),
            static_cast<double>(
                multiplied_weights(config) * item_size(dtype) +
                cached * item_size(bench.device == Device::cuda ? floats : DType::float32))};
  };
}

}  // namespace

Workloads model_workloads() {
  // The vocabulary, layers, width, hidden units, heads, key heads and depth.
  const DecoderConfig trained{8192, 4, 512, 1408, 8, 4, 64};
  const DecoderConfig staged{1024, 4, 512, 1408, 8, 4, 64};
  const DecoderConfig decoded{32000, 12, 768, 2048, 12, 4, 64};
  const DecoderConfig shallow{8192, 1, 512, 1408, 8, 4, 64};
  const DecoderConfig billion{32000, 22, 2048, 5632, 32, 4, 64};
  const auto even = [](int64_t layers) {
    return DecoderConfig{4096, layers, 1024, 2048, 8, 8, 64};
  };
  const auto odd = [](int64_t layers) { return DecoderConfig{4095, layers, 1001, 2047, 9, 9, 64}; };
  return {
      {"train_tp", training_step("tp", trained, 4, 256)},
      {"train_fsdp", training_step("fsdp", trained, 4, 256)},
      {"train_bfloat16", training_step("tp", trained, 4, 256, {.lr = 1e-4}, {.bfloat16 = true})},
      {"train_auto", training_step("auto", trained, 4, 256)},
      {"train_pp", training_step("pp", staged, 8, 256,
                                 {.lr = 1e-4, .micro_batches = 8, .schedule = "zero-bubble"})},
      {"train_pp_10x", training_step("pp", staged, 80, 256,
                                     {.lr = 1e-4, .micro_batches = 80, .schedule = "zero-bubble"})},
      {"train_tp_even", training_step("tp", even(1), 4, 256)},
      {"train_tp_odd", training_step("tp", odd(1), 4, 255)},
      {"train_fsdp_even", training_step("fsdp", even(1), 4, 256)},
      {"train_fsdp_odd", training_step("fsdp", odd(1), 4, 255)},
      {"train_1_layer", training_step("tp", shallow, 2, 256)},
      {"train_1_layer_10x", training_step("tp", shallow, 20, 256)},
      {"decode", decoding(decoded, 128)},
      {"decode_bfloat16", decoding(decoded, 128, DType::bfloat16)},
      {"decode_int8", decoding(decoded, 128, DType::uint8)},
      {"prefill", prefilling(decoded, 512)},
      {"prefill_10x", prefilling(decoded, 5120)},
      {"train_one_rank", training_step("dp", trained, 4, 256)},
      {"decode_one_rank", decoding(decoded, 128)},
      {"decode_10x", decoding(decoded, 1280)},
      {"decode_int8_10x", decoding(decoded, 1280, DType::uint8)},
      {"decode_even", decoding(even(10), 128)},
      {"decode_odd", decoding(odd(10), 127)},
      {"gpu_train",
       training_step("fsdp", billion, 8, 2048, {.lr = 1e-4, .clip = 1}, {.bfloat16 = true})},
      {"gpu_decode", decoding(billion, 1024, DType::bfloat16)}};
}

}  // namespace tessera::benchmarks
