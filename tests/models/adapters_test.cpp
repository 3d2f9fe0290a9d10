// LoRA and quantised weights, under the decoder's plans.

#include "tessera/models/models.h"
#include "tessera/tessera.h"

#include "tests/support/files.h"
#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

using namespace models;

ModelFolder test_model(const std::string& name) {
  return ModelFolder(source_path("tests/models/data/" + name));
}

Tensor answer(const ModelFolder& folder, const std::string& name) {
  return SafetensorsReader::open(folder.path + "/reference.safetensors").read(name);
}

Tensor logits_of(const Decoder& model, const ModelFolder& folder) {
  return Generator(model)
      .feed({answer(folder, "input_ids").to_vector<int64_t>()}, true)[0]
      .full_tensor()
      .local();
}

RANKS_TEST("adapters start as nothing, train alike on every mesh, and merge without a change") {
  on_ranks({3, 4}, [](World& world) {
    for (const char* name : {"gpt2", "llama-tied", "phi3", "neox"}) {
      INFO(name);
      const ModelFolder folder = test_model(name);
      const auto train = [&](const DeviceMesh& mesh) {
        const Decoder model(folder.config);
        const size_t plain = model.named_parameters().size();
        nn::add_lora(model, {projection_patterns(folder.config), 3, 5.0, 0.2});
        shard(model, mesh, {.sequence_parallel = true});
        manual_seed(1);
        folder.load_weights(model);
        CHECK_EQ(model.parameters().size(), model.named_parameters().size() - plain);
        CHECK_LT(distance(logits_of(model, folder), answer(folder, "logits")), 1e-4);
        Trainer trainer(model, {.lr = 0.01, .clip = 1});
        for (int step = 0; step < 3; ++step) trainer.step(next_token_batch(answer(folder, "rows")));
        model.eval();
        const Tensor adapted = logits_of(model, folder);
        CHECK_GT(distance(adapted, answer(folder, "logits")), 0.1);
        nn::merge_lora(model);
        CHECK_EQ(model.named_parameters().size(), plain);
        CHECK_LT(distance(logits_of(model, folder), adapted), 1e-4);
        return adapted;
      };
      const DeviceMesh mesh(world, parse_mesh_dims(world.size() == 3 ? "tp=3" : "fsdp=2,tp=2"));
      const Tensor sharded = train(mesh);
      CHECK_LT(distance(sharded, train(mesh.local())), 1e-3);
    }
  });
}

TEST_CASE("an adapter adds alpha over its rank times B A, and is exported under PEFT's names") {
  const TemporaryFolder folder;
  simulate(2, [&](World& world) {
    const DeviceMesh mesh(world, {{"tp", 2}});
    nn::Sequential model;
    const nn::Linear& layer = model.emplace_back<nn::Linear>(5, 3);
    nn::add_lora(model, {{"0"}, 2, 3.0});
    nn::parallelize(model, mesh, {{"0", nn::RowWise()}});
    nn::initialize(model, mesh);
    const std::vector<nn::NamedParameter> all = model.named_parameters();
    all[3].parameter.set_value(randn({3, 2}, mesh));
    const DTensor x = randn({4, 5}, mesh);
    const DTensor weight =
        layer.weight.value() + 1.5 * matmul(all[3].parameter.value(), all[2].parameter.value());
    CHECK(allclose(model(x), linear(x, weight), {.atol = 1e-5}));

    CHECK_ERROR(export_model(world, folder.path(), model, {}), "\"0\"", "merge_lora");
    export_adapter(world, folder.path(), model, "a \"base\"");
    const SafetensorsReader stored = SafetensorsReader::open(folder / "adapter_model.safetensors");
    CHECK_EQ(stored.names(), std::vector<std::string>{"base_model.model.0.lora_A.weight",
                                                      "base_model.model.0.lora_B.weight"});
    CHECK(
        identical(stored.read(stored.names()[0]), all[2].parameter.stored().full_tensor().local()));
    const ConfigFile config(folder / "adapter_config.json");
    CHECK_EQ(config.size("r") * 10 + config.size("lora_alpha"), 23);
    CHECK_EQ(config.names("target_modules"), std::vector<std::string>{"0"});
  });
}

TEST_CASE("adapters that cannot work are refused") {
  simulate(1, [](World& world) {
    const ModelFolder folder = test_model("llama-tied");
    const Decoder model(folder.config);
    CHECK_ERROR(nn::add_lora(model, {{"q_proj"}}), "\"q_proj\"", "model.layers.0.self_attn.q_proj");
    CHECK_ERROR(nn::add_lora(model, {{"lm_head"}, 0}), "rank 0");
    CHECK_ERROR(export_adapter(world, "unused", model, ""), "add_lora");
    nn::add_lora(model, {{"lm_head"}});
    CHECK_ERROR(nn::add_lora(model, {{"lm_head"}}), "lm_head", "already");
    shard(model, DeviceMesh(world, {1}));
    CHECK_ERROR(nn::add_lora(model, {projection_patterns(folder.config)}), "before any plan");
    folder.load_weights(model);
    CHECK_ERROR(nn::merge_lora(model), "lm_head", "tied");
    CHECK_ERROR(nn::quantize(model), "before");
  });
}

RANKS_TEST("a quantised model computes what its rounded weights do, on every mesh") {
  on_ranks({2, 5}, [](World& world) {
    for (const char* name : {"gpt2", "llama-tied", "gemma3", "phi3"}) {
      INFO(name);
      const ModelFolder folder = test_model(name);
      const DeviceMesh mesh(world, {{"tp", -1}});
      const Decoder quantised(folder.config);
      nn::quantize(quantised);
      shard(quantised, mesh);
      folder.load_weights(quantised, {.dtype = std::nullopt});
      CHECK_ERROR(quantised.named_parameters()[0].parameter.stored(), "quantised");

      const Decoder rounded(folder.config);
      shard(rounded, mesh.local());
      folder.load_weights(rounded);
      const std::vector<nn::NamedParameter> weights = quantised.distinct_parameters();
      for (size_t i = 0; i < weights.size(); ++i) {
        const nn::Parameter own = rounded.distinct_parameters()[i].parameter;
        const DTensor value =
            weights[i].parameter.value().detach().to(DType::float32).full_tensor();
        const DTensor exact = own.stored().detach();
        CHECK((value - exact).abs().max().item<double>() <= exact.abs().max().item<double>() / 250);
        own.set_value(value);
      }
      CHECK_LT(distance(logits_of(quantised, folder), logits_of(rounded, folder)), 1e-4);
    }
  });
}

TEST_CASE("a generator has no dropout, and goes past the context alike alone and in a batch") {
  simulate(1, [](World& world) {
    ModelFolder folder = test_model("qwen2");
    folder.config.dropout = 0.5;
    const Decoder model(folder.config);
    shard(model, DeviceMesh(world, {1}));
    folder.load_weights(model);
    Tokens text(folder.config.context + 6);
    for (size_t i = 0; i < text.size(); ++i) text[i] = static_cast<int64_t>(i * i % 29);
    CHECK_LT(distance(Generator(model).feed({text})[0].local(),
                      Generator(model).feed({text, {1}})[0].local()),
             1e-4);
    CHECK(model.is_training());

    const ModelFolder learnt = test_model("gpt2");
    const Decoder gpt2(learnt.config);
    shard(gpt2, model.mesh());
    learnt.load_weights(gpt2);
    CHECK_ERROR(Generator(gpt2).feed({Tokens(25)}), "Generator", "24 positions");
  });
}

RANKS_TEST("micro-batches give the loss and gradients of the whole batch, whatever their labels") {
  on_ranks({4}, [](World& world) {
    const ModelFolder folder = test_model("qwen2");
    Batch batch = next_token_batch(answer(folder, "rows"));
    // The first row has no label, and the second two.
    batch.labels.write({Runs::range(0, 2), Runs::range(0, 9)},
                       Tensor::full({2, 9}, kNoLabel, DType::int64));
    batch.labels.write({Runs::range(0, 1), Runs::range(9, 11)},
                       Tensor::full({1, 2}, kNoLabel, DType::int64));
    const auto results = [&](const DeviceMesh& mesh, int64_t parts) {
      const Decoder model(folder.config);
      shard(model, mesh);
      folder.load_weights(model);
      Evaluation evaluation;
      evaluation.add(model, batch, parts);
      CHECK_EQ(evaluation.labels, 13);
      std::vector<DTensor> all = {accumulate_gradients(model, batch, parts).flatten()};
      CHECK_EQ(evaluation.loss(), doctest::Approx(all[0].item<double>()));
      for (const DTensor& weight : model.parameters()) all.push_back(weight.grad().flatten());
      for (DTensor& x : all) x = x.full_tensor();
      return cat(all).local();
    };
    const Tensor whole = results(DeviceMesh(world, {4}).local(), 1);
    for (const char* dims : {"dp=2,tp=2", "fsdp=2,cp=2"}) {
      for (const int64_t parts : {2, 7})
        CHECK_LT(distance(results({world, parse_mesh_dims(dims)}, parts), whole), 1e-5);
    }
  });
}

}  // namespace
}  // namespace tessera::testing
