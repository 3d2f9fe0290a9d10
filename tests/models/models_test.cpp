// The folders under data/ and their references come from scripts/make_test_models.py.

#include "tessera/autograd/backward.h"
#include "tessera/checkpoint/safetensors.h"
#include "tessera/dtensor/distribute.h"
#include "tessera/dtensor/grad_mode.h"
#include "tessera/models/generation.h"
#include "tessera/models/model_folder.h"
#include "tessera/models/plans.h"
#include "tessera/ops/random.h"
#include "tessera/ops/reductions.h"
#include "tessera/ops/slicing.h"
#include "tessera/ops/tensor_index.h"

#include "tests/support/decoders.h"
#include "tests/support/files.h"
#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

using namespace models;

/// The logits reach about 5, and a mistake moves them by tenths.
constexpr double kRounding = 1e-4;
const std::string kModels[] = {"gpt2",      "gpt2-bare", "llama-tied",  "llama-split", "llama3",
                               "mistral",   "qwen2",     "qwen3",       "gemma2",      "gemma3",
                               "phi3",      "neox",      "neox-serial", "mixtral",     "qwen2-moe",
                               "qwen3-moe", "granitemoe"};

std::string folder_of(const std::string& name) { return source_path("tests/models/data/" + name); }

Tensor reference(const std::string& name, const std::string& tensor) {
  return SafetensorsReader::open(folder_of(name) + "/reference.safetensors").read(tensor);
}

Tensor whole(const DTensor& x) { return x.full_tensor().local(); }

/// A test model with its weights, in the dtype in which they are stored.
struct Loaded {
  Loaded(const std::string& name, const DeviceMesh& mesh)
      : folder(folder_of(name)), model(folder.config) {
    shard(model, mesh);
    bytes_read = folder.load_weights(model, {.dtype = std::nullopt});
  }

  ModelFolder folder;
  Decoder model;
  int64_t bytes_read;
};

RANKS_TEST("pretrained models give the logits and greedy tokens of transformers") {
  on_ranks({1, 2, 3, 5}, [](World& world) {
    for (const std::string& name : kModels) {
      INFO(name);
      const Loaded loaded(name, {world, {{"tp", -1}}});
      Generator generator(loaded.model);
      const DTensor logits =
          generator.feed({reference(name, "input_ids").to_vector<int64_t>()}, true);
      CHECK_LT(distance(whole(logits[0]), reference(name, "logits")), kRounding);

      const Tokens expected = reference(name, "greedy").to_vector<int64_t>();
      Tokens tokens;
      while (tokens.size() < expected.size()) tokens.push_back(generator.next()[0]);
      CHECK_EQ(tokens, expected);
    }
  });
}

RANKS_TEST("the last token alone has the logits of transformers, and the gradients of all") {
  on_ranks({1, 4}, [](World& world) {
    const DeviceMesh mesh(world, parse_mesh_dims(world.size() == 1 ? "tp=1" : "cp=2,tp=2"));
    for (const std::string name : {"gpt2", "gemma2", "neox", "mixtral"}) {
      INFO(name);
      ModelFolder folder(folder_of(name));
      folder.config.recompute = world.size() > 1;
      const Decoder model(folder.config);
      shard(model, mesh, {.sequence_parallel = world.size() > 1});
      folder.load_weights(model);
      Placements by_token(mesh.ndim());
      by_token[0] = Shard(1);
      const DTensor tokens =
          distribute_tensor(reference(name, "input_ids").reshape({1, -1}), mesh, by_token);
      const DTensor last = model(tokens, {.last_token_only = true});
      CHECK_LT(distance(whole(last[0]), reference(name, "logits").narrow(0, tokens.size(1) - 1, 1)),
               kRounding);
      const DTensor table = model.parameters()[0];
      CHECK_LT(distance(whole(grad(mean(last), {table})[0]),
                        whole(grad(mean(narrow(model(tokens), 1, -1, 1)), {table})[0])),
               kRounding);
    }
  });
}

RANKS_TEST("three steps of training give the losses of transformers") {
  on_ranks({1, 2, 3, 4, 5}, [](World& world) {
    const char* meshes[] = {"dp=1", "fsdp=2", "tp=3", "cp=2,tp=2", "tp=5"};
    const DeviceMesh mesh(world, parse_mesh_dims(meshes[world.size() - 1]));
    for (const std::string& name : kModels) {
      INFO(name);
      ModelFolder folder(folder_of(name));
      folder.config.recompute = world.size() == 2;
      const Decoder model(folder.config);
      shard(model, mesh, {.sequence_parallel = world.size() == 4});
      folder.load_weights(model);
      Trainer trainer(model, {.lr = 0.01, .micro_batches = world.size() == 3 ? 2 : 1});
      const Batch batch = next_token_batch(reference(name, "rows"));
      for (const double loss : reference(name, "losses").to_vector<double>()) {
        CHECK_LT(std::abs(trainer.step(batch).item<double>() - loss), kRounding);
      }
    }
  });
}

RANKS_TEST("texts of different lengths continue in a batch as transformers continues each alone") {
  on_ranks({2}, [](World& world) {
    for (const std::string& name : kModels) {
      INFO(name);
      const Loaded loaded(name, {world, {{"tp", -1}}});
      const Tokens penalised = reference(name, "penalised").to_vector<int64_t>();
      std::vector<Tokens> texts(2, reference(name, "input_ids").to_vector<int64_t>());
      texts[1].insert(texts[1].end(), penalised.begin(), penalised.begin() + 5);
      Generator generator(loaded.model, {.repetition_penalty = 1.5});
      generator.feed(texts);
      for (size_t i = 0; i + 5 < penalised.size(); ++i)
        CHECK_EQ(generator.next(), Tokens{penalised[i], penalised[i + 5]});
    }
  });
}

RANKS_TEST("a rank reads only its own part of each weight") {
  // Of llama-tied, in bfloat16: 31 tokens of width 18, and two layers with three groups of heads
  // and 11 hidden units. A group has three query heads, a key head and a value head, of depth 4.
  const auto bytes = [](int64_t tokens, int64_t groups, int64_t hidden) {
    return (tokens + 2 * (groups * (3 + 1 + 1 + 3) * 4 + 3 * hidden + 2) + 1) * 18 * 2;
  };
  const std::vector<int64_t> on_two = {bytes(16, 2, 6), bytes(15, 1, 5)};
  const std::vector<int64_t> on_four = {bytes(8, 1, 3), bytes(8, 1, 3), bytes(8, 1, 3),
                                        bytes(7, 0, 2)};
  on_ranks({2, 4}, [&](World& world) {
    CHECK_EQ(Loaded("llama-tied", {world, {{"tp", -1}}}).bytes_read,
             (world.size() == 2 ? on_two : on_four)[world.rank()]);
  });
}

RANKS_TEST("a rank keeps the bytes that it reads, in their dtype") {
  on_ranks({2, 5}, [](World& world) {
    for (const std::string& name : kModels) {
      INFO(name);
      const Loaded loaded(name, {world, {{"tp", -1}}});
      int64_t kept = 0;
      for (const DTensor& weight : loaded.model.parameters()) {
        kept += weight.local().nbytes();
        CHECK_EQ(item_size(weight.dtype()), name.starts_with("gpt2") ? 4 : 2);
      }
      CHECK_EQ(loaded.bytes_read, kept);
    }
  });
}

/// Token by token across the cache's first growth, and then a block that forces another.
void check_cached_decoding(const Decoder& model, const DeviceMesh& mesh) {
  std::vector<int64_t> tokens(530);
  for (int64_t i = 0; i < std::ssize(tokens); ++i) tokens[i] = (i * i + i / 7) % 11;
  const Tensor at_once = whole(Generator(model).feed({tokens}, true)[0]);

  Generator decoder(model);
  int64_t done = 0;
  for (const int64_t count : {3, 1, 250, 1, 1, 1, 1, 271, 1}) {
    const DTensor logits =
        decoder.feed({Tokens(&tokens[done], tokens.data() + done + count)}, true)[0];
    CHECK_LT(distance(whole(logits), at_once.narrow(0, done, count)), kRounding);
    done += count;
  }
  const NoGrad inference;
  const DTensor row = distribute_tensor(Tensor::from(tokens, {1, -1}), mesh, {Replicate()});
  CHECK_LT(distance(whole(model(row)).reshape(at_once.shape()), at_once), kRounding);
}

RANKS_TEST("decoding with a cache gives the logits of decoding without") {
  on_ranks({1, 2}, [](World& world) {
    const DeviceMesh mesh(world, {{"tp", -1}});
    for (const char* name : {"llama-tied", "gemma3"})
      check_cached_decoding(Loaded(name, mesh).model, mesh);

    const DecoderConfig config = gpt2_config(11, 530, 2, 6, 3);
    const models::Decoder gpt2(config);
    nn::parallelize(gpt2, mesh, tensor_parallel_plan(config));
    manual_seed(1);
    nn::initialize(gpt2, mesh);
    check_cached_decoding(gpt2, mesh);
  });
}

void check_cache_stays(const DecoderConfig& config, const DeviceMesh& mesh) {
  const Decoder model(config);
  nn::parallelize(model, mesh, tensor_parallel_plan(config));
  nn::initialize(model, mesh);
  Generator decoder(model);
  constexpr int64_t kTokens = 200;
  decoder.feed({Tokens(kTokens, 1)});
  for (int step = 0; step < 3; ++step) {
    reset_peak_memory();
    const int64_t before = memory_stats().bytes_in_use;
    decoder.feed({{2}});
    // Less than the keys of one head, of depth 64, would take.
    CHECK_LT(memory_stats().peak_bytes - before, kTokens * 64 * 4 / 2);
    CHECK_EQ(memory_stats().bytes_in_use, before);
  }
}

RANKS_TEST("decoding does not copy the cache") {
  on_ranks({1, 2}, [](World& world) {
    const DeviceMesh mesh(world, {{"tp", -1}});
    DecoderConfig gpt2 = gpt2_config(5, 256, 2, 192, 3);
    gpt2.hidden = 8;
    check_cache_stays(gpt2, mesh);
    check_cache_stays(DecoderConfig{.vocabulary = 5,
                                    .layers = 2,
                                    .width = 8,
                                    .hidden = 8,
                                    .heads = 6,
                                    .kv_heads = 3,
                                    .depth = 64},
                      mesh);
  });
}

}  // namespace
}  // namespace tessera::testing
