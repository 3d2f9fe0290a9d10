// The folders under data/ and their gradients come from scripts/make_test_models.py.

#include "tests/support/experts.h"

#include <filesystem>

#include "tessera/models/models.h"
#include "tessera/tessera.h"

#include "tests/checkpoint/support.h"
#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

using namespace models;

const std::string kExpertModels[] = {"mixtral", "qwen2-moe", "qwen3-moe", "granitemoe"};

std::string expert_folder(const std::string& name) {
  return source_path("tests/models/data/" + name);
}

/// All of a tensor of any stage, on every rank.
Tensor on_all_ranks(const DTensor& x, const DeviceMesh& mesh) {
  return x.redistribute(mesh, Placements(mesh.ndim())).local();
}

void check_gradients(const std::string& name, const std::string& test_case, const DeviceMesh& mesh,
                     bool is_stacked, int64_t micro_batches) {
  INFO(name, ", ", test_case, " on ", to_string(mesh));
  const auto answers = SafetensorsReader::open(expert_folder(name) + "/gradients.safetensors");
  const auto answer = [&](const std::string& of) { return answers.read(test_case + "/" + of); };
  ModelFolder folder(expert_folder(name) + (is_stacked ? "/stacked" : ""));
  folder.config.experts.top_k = answer("top_k").item<int64_t>();
  folder.config.experts.balance_loss = 0.3;
  const Decoder model(folder.config);
  shard(model, mesh, {.sequence_parallel = is_stacked});
  folder.load_weights(model);

  const Batch batch = {answer("tokens"), answer("labels")};
  const DTensor loss = accumulate_gradients(model, batch, micro_batches);
  CHECK_LT(distance(loss.local(), answer("loss")), 1e-4);
  for (const nn::NamedParameter& named : model.named_parameters()) {
    INFO(named.name);
    const DTensor& weight = named.parameter.stored();
    const DTensor gradient = weight.mesh().is_member() ? weight.grad() : zeros_like(weight);
    CHECK_LT(distance(on_all_ranks(gradient, mesh), answer(named.name)), 1e-4);
  }
  if (test_case == "one expert") CHECK_EQ(moe::imbalance(moe::take_loads(model)), 5);

  const NoGrad inference;
  const DTensor logits = model(place_batch(batch, mesh, {.batch_dims = {"ep"}}).tokens);
  CHECK_LT(distance(on_all_ranks(logits[0], mesh), answer("logits")), 1e-4);
}

RANKS_TEST("models with experts have transformers' logits and gradients, with its balance loss") {
  on_ranks({3, 4}, [](World& world) {
    int turn = 0;
    for (const char* dims :
         world.size() == 3 ? std::vector{"ep=3"} : std::vector{"ep=2,tp=2", "ep=2,pp=2"}) {
      for (const std::string& name : kExpertModels) {
        for (const char* test_case : {"padded", "one row", "one expert"}) {
          ++turn;
          check_gradients(name, test_case, {world, parse_mesh_dims(dims)}, turn % 2 == 0,
                          1 + turn / 3 % 3);
        }
      }
    }
  });
}

RANKS_TEST("a rank reads and keeps only its own experts, from either form of the files") {
  on_ranks({3, 6}, [](World& world) {
    for (const char* form : {"", "/stacked"}) {
      const ModelFolder folder(expert_folder("mixtral") + form);
      const Decoder model(folder.config);
      shard(model, {world, {{"ep", -1}}});
      // Two layers with five experts of 3 * 7 * 10 weights, beside 1,690 others, in bfloat16.
      const int64_t own =
          world.size() == 3 ? (world.rank() < 2 ? 2 : 1) : (world.rank() < 5 ? 1 : 0);
      const int64_t bytes = 2 * (1690 + 2 * own * 210);
      CHECK_EQ(folder.load_weights(model, {.dtype = std::nullopt}), bytes);
      int64_t kept = 0;
      for (const DTensor& weight : model.parameters()) kept += weight.local().nbytes();
      CHECK_EQ(kept, bytes);
    }
  });
}

TEST_CASE("files that lack an expert, or have one too many, are refused by its name") {
  simulate(1, [](World& world) {
    const auto load_with = [&](int64_t experts) {
      const auto files = SafetensorsReader::open(expert_folder("mixtral"));
      std::map<std::string, Tensor> tensors;
      for (const std::string& name : files.names()) tensors[name] = files.read(name);
      const std::string layer = "model.layers.1.block_sparse_moe.experts.";
      if (experts < 5) tensors.erase(layer + "4.w3.weight");
      if (experts > 5) tensors[layer + "5.w2.weight"] = tensors[layer + "4.w2.weight"];
      const TemporaryFolder folder;
      save_safetensors(folder / "model.safetensors", tensors);
      std::filesystem::copy(expert_folder("mixtral") + "/config.json", folder / "config.json");
      const ModelFolder source(folder / "");
      const Decoder model(source.config);
      shard(model, {world, {1}});
      source.load_weights(model);
    };
    CHECK_ERROR(load_with(4), "experts.4.w3.weight", "missing", "gate_up_proj");
    CHECK_ERROR(load_with(6), "experts.5.w2.weight", "no place");
  });
}

Tensor losses_on_one_rank(const DecoderConfig& config, int steps) {
  return simulate(1, [&](World& world) {
    return StagedTraining{.steps = steps, .config = config}.losses(DeviceMesh(world, {1}));
  })[0];
}

RANKS_TEST("twenty steps on ep=3,fsdp=2 match one rank, and resume on ep=2,tp=2") {
  const Tensor wanted = losses_on_one_rank(five_experts(), 20);
  CHECK_LT(wanted.to_vector<double>().back(), wanted.to_vector<double>().front() - 0.1);
  on_ranks({6}, [&](World& world) {
    const SharedFolder folder(world);
    const auto train = [&](const DeviceMesh& mesh, int first) {
      const Decoder model(five_experts());
      shard(model, mesh);
      manual_seed(7);
      nn::initialize(model, mesh);
      Trainer trainer(model, {3e-3, 0.5});
      CheckpointState state;
      state.add("model", model);
      state.add("optimizer", trainer.optimizer(), model);
      if (first > 1) load_checkpoint(world, folder.path + "/run", state);
      for (int step = first; mesh.is_member() && step <= 20; ++step) {
        const DTensor loss = trainer.step(seven_rows(step));
        CHECK_LT(std::abs(loss.item<double>() - wanted.to_vector<double>()[step - 1]), 1e-4);
        if (first == 1 && step == 15) save_checkpoint(world, folder.path + "/run", state);
      }
    };
    train({world, parse_mesh_dims("ep=3,fsdp=2")}, 1);
    train({world, parse_mesh_dims("ep=2,tp=2"), {.ranks = {0, 1, 2, 3}}}, 16);
  });
}

RANKS_TEST("experts go with every other mesh dim, schedule, recomputation and sharded optimizer") {
  for (const bool pools_layers : {false, true}) {
    DecoderConfig config = five_experts();
    config.experts.pools_layers = pools_layers;
    const Tensor wanted = losses_on_one_rank(config, 2);
    on_ranks({4, 8}, [&](World& world) {
      int turn = pools_layers ? 1 : 0;
      const std::vector meshes =
          world.size() == 4
              ? std::vector{"ep=4",      "ep=2,tp=2", "cp=2,ep=2",  "ep=2,pp=2",
                            "pp=2,ep=2", "dp=2,ep=2", "fsdp=2,tp=2"}
              : std::vector{"ep=8", "fsdp=2,ep=2,tp=2", "pp=2,fsdp=2,ep=2", "pp=2,ep=2,tp=2"};
      for (const char* dims : meshes) {
        INFO(dims, " in turn ", turn);
        StagedTraining training{kScheduleNames[turn % 4],
                                1 + turn % 3,
                                2,
                                {.sequence_parallel = turn % 2 == 0,
                                 .shard_optimizer = turn % 4 != 0,
                                 .stages_per_rank = turn % 4 == 2 ? 2 : 1},
                                {.regather = turn % 3 == 0},
                                config};
        training.config.recompute = turn % 3 != 0;
        training.config.recompute_cheap_ops_only = turn % 2 == 1;
        CHECK_LT(distance(training.losses({world, parse_mesh_dims(dims)}), wanted), 1e-4);
        ++turn;
      }
    });
  }
}

TEST_CASE("experts in bfloat16 have the losses of one rank in bfloat16") {
  const StagedTraining training{"1f1b", 2, 3, {.bfloat16 = true}, {}, five_experts()};
  const Tensor wanted =
      simulate(1, [&](World& world) { return training.losses(DeviceMesh(world, {1})); })[0];
  CHECK_GT(distance(wanted, losses_on_one_rank(five_experts(), 3)), 1e-6);
  simulate(8, [&](World& world) {
    CHECK_LT(distance(training.losses({world, parse_mesh_dims("fsdp=2,ep=2,tp=2")}), wanted), 5e-3);
  });
}

TEST_CASE("a dry run gives each expert equally many tokens, and says so") {
  const auto report = [](const DecoderConfig& config) {
    return dry_run(4, [&](World& world) {
      const Decoder model(config);
      const DeviceMesh mesh(world, {{"ep", 4}});
      shard(model, mesh);
      nn::initialize(model, mesh);
      Trainer(model).step(next_token_batch(Tensor::empty({8, 65}, DType::int64, Device::meta)));
    });
  };
  DecoderConfig config = seven_layers();
  CHECK_FALSE(report(config).assumes_even_load);
  config.model_type = "mixtral";
  config.experts = {.count = 8, .top_k = 2, .hidden = 6};
  const DryRunReport with_experts = report(config);
  CHECK(with_experts.assumes_even_load);
  CHECK_NE(to_string(with_experts).find("even load"), std::string::npos);
  // A rank has 128 tokens, and its experts 256 rows. Backward has twice the forward's products.
  CHECK_EQ(with_experts.by_module.at("model.layers.3.mlp").flops,
           3 * 2 * (128 * 10 * 8 + 256 * 3 * 10 * 6));
}

TEST_CASE("a decoder refuses experts that its model type cannot have") {
  DecoderConfig config = five_experts();
  config.model_type = "llama";
  CHECK_ERROR(Decoder(config), "llama", "no experts", "mixtral");
  config.model_type = "mixtral";
  CHECK_ERROR(Decoder(config), "layer 1", "experts.count");
  config = five_experts();
  config.experts.top_k = 6;
  CHECK_ERROR(Decoder(config), "top_k is 6", "5 experts");
}

}  // namespace
}  // namespace tessera::testing
