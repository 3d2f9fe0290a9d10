// Configs are read as transformers reads them.

#include "tessera/autograd/backward.h"
#include "tessera/checkpoint/pretrained.h"
#include "tessera/dtensor/distribute.h"
#include "tessera/models/detail/json_file.h"
#include "tessera/models/model_folder.h"
#include "tessera/models/plans.h"
#include "tessera/ops/reductions.h"

#include "tests/support/files.h"
#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

using namespace models;

/// The test model `name` with some keys of its config replaced.
ModelFolder open_with(const std::string& name, const std::string& changes) {
  const TemporaryFolder folder;
  nlohmann::json config =
      detail::read_json_file(source_path("tests/models/data/" + name + "/config.json"));
  config.update(nlohmann::json::parse(changes));
  write_file(folder / "config.json", config.dump());
  return ModelFolder(folder.path());
}

TEST_CASE("of several end tokens, examples get the one that the tokenizer names") {
  const TemporaryFolder folder;
  write_file(folder / "config.json", R"({"model_type": "gpt2", "eos_token_id": [1, 2]})");
  write_file(folder / "tokenizer.json",
             R"({"pre_tokenizer": {"type": "ByteLevel"}, "decoder": {"type": "ByteLevel"},
    "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "c": 2}, "merges": []}})");
  CHECK_EQ(ModelFolder(folder.path()).data_options(1, 1).end_token.value_or(-1), 1);
  for (const char* settings : {R"({"eos_token": "c"})", R"({"eos_token": {"content": "c"}})"}) {
    write_file(folder / "tokenizer_config.json", settings);
    CHECK_EQ(ModelFolder(folder.path()).data_options(1, 1).end_token.value_or(-1), 2);
  }
}

TEST_CASE("GPT-2's aliases win over its own names") {
  const ModelFolder folder = open_with("gpt2", R"({"num_attention_heads": 2, "hidden_size": 8,
      "num_hidden_layers": 1, "max_position_embeddings": 9})");
  CHECK(to_string(folder.config).starts_with("1 layers, width 8, hidden 19, 2 heads"));
  CHECK(folder.config.context == 9);
  CHECK_ERROR(open_with("gpt2", R"({"num_attention_heads": 5})"), "num_attention_heads", "divide");
}

TEST_CASE("rope_scaling replaces the whole of rope_parameters, unless it is empty") {
  const std::pair<std::string, std::string> cases[] = {
      {R"({"rope_scaling": {"rope_type": "default", "rope_theta": 7}})", "7"},
      {R"({"rope_scaling": {"rope_type": "default"}})", "10000"},
      {R"({"rope_scaling": {"type": "default"}, "rope_theta": 3})", "3"},
      {R"({"rope_scaling": {}, "rope_theta": 3})", "50"},
      {R"({"rope_scaling": null})", "50"}};
  for (const auto& [changes, theta] : cases) {
    CHECK_ERROR(throw Error(to_string(open_with("llama-tied", changes).config)),
                "rope_theta " + theta + " ");
  }
}

TEST_CASE("attention other than causal is refused") {
  for (const char* name : {"gpt2", "llama-tied"}) {
    CHECK_ERROR(open_with(name, R"({"is_causal": false})"), "\"is_causal\" is false");
    CHECK_ERROR(open_with(name, R"({"is_causal": null})"), "\"is_causal\" is null");
    CHECK(open_with(name, R"({"is_causal": true})").config.context == 24);
  }
}

DecoderConfig config_of(const std::string& json) {
  const TemporaryFolder folder;
  write_file(folder / "config.json", json);
  return read_config(folder / "config.json");
}

TEST_CASE("configs of transformers 4 are read with their defaults") {
  using Windows = std::vector<std::optional<int64_t>>;
  const DecoderConfig gemma = config_of(R"({"model_type": "gemma3_text", "num_hidden_layers": 3,
      "sliding_window_pattern": 2, "rope_local_base_freq": 7, "rope_scaling": {"rope_type": "linear", "factor": 8}})");
  CHECK(gemma.windows == Windows{4096, {}, 4096});
  CHECK((gemma.tied && gemma.depth == 256 && gemma.attention_scale == 1.0 / 16 &&
         !gemma.logit_softcap));
  CHECK((gemma.rope.theta == 1e6 && gemma.rope.factor == 8));
  CHECK((gemma.window_rope->theta == 7 && gemma.window_rope->factor == 1));
  CHECK(config_of(R"({"model_type": "gemma2"})").logit_softcap == 30);
  CHECK_FALSE(
      config_of(R"({"model_type": "gemma2", "final_logit_softcapping": null})").logit_softcap);

  const DecoderConfig pythia = config_of(R"({"model_type": "gpt_neox", "hidden_size": 512,
      "num_attention_heads": 8, "rotary_emb_base": 500})");
  CHECK((pythia.rope.dims == 16 && pythia.rope.theta == 500 && pythia.parallel_residual));

  const DecoderConfig qwen =
      config_of(R"({"model_type": "qwen2", "num_hidden_layers": 2, "max_window_layers": 0,
      "num_key_value_heads": null, "num_attention_heads": 8, "rope_theta": 1e6,
      "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}})");
  CHECK((qwen.windows == Windows(2) && qwen.kv_heads == 8 && qwen.context == 131072));
  CHECK_EQ(qwen.rope.gain, doctest::Approx(1.138629));
  CHECK(config_of(R"({"model_type": "mistral", "num_hidden_layers": 1})").windows == Windows{4096});
  CHECK(config_of(R"({"model_type": "mistral", "num_hidden_layers": 1, "sliding_window": null})")
            .windows == Windows(1));
}

TEST_CASE("configs with experts are read with their defaults, and bad ones refused by name") {
  const DecoderConfig mixtral =
      config_of(R"({"model_type": "mixtral", "output_router_logits": true})");
  CHECK(mixtral.rope.theta == 1e6);
  CHECK(mixtral.experts.hidden == 14336);
  CHECK(mixtral.experts.balance_loss == 0.001);
  const DecoderConfig qwen = config_of(R"({"model_type": "qwen3_moe", "num_hidden_layers": 5,
      "num_experts": 9, "decoder_sparse_step": 2, "mlp_only_layers": [3]})");
  CHECK(qwen.experts.count == 9);
  CHECK(qwen.experts.dense_layers == std::vector<int64_t>{0, 2, 3, 4});
  CHECK(qwen.experts.balance_loss == 0);
  CHECK_FALSE(qwen.experts.normalize);
  CHECK_ERROR(open_with("mixtral", R"({"num_experts_per_tok": 6})"), "num_experts_per_tok",
              "5 experts");
  CHECK_ERROR(open_with("mixtral", R"({"hidden_act": "gelu"})"), "hidden_act", "silu");
  CHECK_ERROR(open_with("granitemoe", R"({"num_local_experts": 1000000})"), "num_local_experts");
}

TEST_CASE("a field that would change the result and is not implemented is refused by name") {
  CHECK_ERROR(open_with("phi3", R"({"rope_scaling": {"type": "longrope"}})"),
              "\"rope_scaling.type\" is \"longrope\"");
  CHECK_ERROR(open_with("phi3", R"({"rope_scaling": {"type": "yarn", "factor": 2}})"), "\"yarn\"",
              "not implemented");
  CHECK_ERROR(open_with("llama3", R"({"rope_scaling": {"rope_type": "llama3", "factor": 2}})"),
              "low_freq_factor\" is missing");
  CHECK_ERROR(open_with("llama3", R"({"partial_rotary_factor": 0.5})"), "partial_rotary_factor");
  CHECK_ERROR(open_with("neox", R"({"rope_parameters": {"partial_rotary_factor": 0.4}})"),
              "partial_rotary_factor", "3 dims");
  CHECK_ERROR(open_with("gemma3", R"({"use_bidirectional_attention": true})"),
              "use_bidirectional_attention");
  CHECK_ERROR(open_with("gemma3", R"({"layer_types": ["full_attention"]})"), "layer_types",
              "2 layers");
  CHECK_ERROR(open_with("qwen3", R"({"layer_types": ["full_attention", "linear_attention"]})"),
              "linear_attention");
  CHECK_ERROR(open_with("qwen3", R"({"hidden_act": "mish"})"), "\"hidden_act\" is \"mish\"");
  CHECK_ERROR(open_with("qwen3", R"({"architectures": ["Qwen3ForSequenceClassification"]})"),
              "architectures");
  CHECK_ERROR(Decoder({.vocabulary = 5, .layers = 1, .width = 6, .hidden = 1, .heads = 2}),
              "3 dims");
  CHECK_ERROR(
      Decoder({.vocabulary = 5, .layers = 1, .width = 6, .hidden = 1, .heads = 3, .kv_heads = 2}),
      "3 heads", "2 key heads");
}

RANKS_TEST("a Llama's padding token gets no gradient from look-ups") {
  on_ranks({1, 2}, [](World& world) {
    const DeviceMesh mesh(world, {{"tp", -1}});
    for (const std::string id : {"30", "-1", "null", "31"}) {
      const ModelFolder folder = open_with("llama-tied", R"({"pad_token_id": )" + id + "}");
      const Decoder model(folder.config);
      shard(model, mesh);
      load_pretrained(model, mesh,
                      SafetensorsReader::open(source_path("tests/models/data/llama-tied")));
      const Tensor tokens = Tensor::from<int64_t>({2, 30}, {1, 2});
      backward(sum(model.features(distribute_tensor(tokens, mesh, {Replicate()}))));
      const Tensor grad = model.parameters()[0].grad().full_tensor().local();
      const auto is_zero = [&](int row) {
        return distance(grad.narrow(0, row, 1), Tensor::zeros({1, 18})) == 0;
      };
      CHECK_FALSE(is_zero(2));
      CHECK(is_zero(30) == (id == "30" || id == "-1"));
    }
  });
}

}  // namespace
}  // namespace tessera::testing
