// Configs are read as transformers reads them.

#include "tessera/autograd/backward.h"
#include "tessera/dtensor/distribute.h"
#include "tessera/ops/reductions.h"

#include "examples/common/model_folder.h"
#include "examples/text/json_file.h"
#include "tests/support/files.h"
#include "tests/support/testing.h"

namespace tessera {
namespace {

using namespace examples;
using namespace testing;

/// The test model `name` with some keys of its config replaced.
ModelFolder open_with(const std::string& name, const std::string& changes) {
  const TemporaryFolder folder;
  nlohmann::json config =
      read_json_file(source_path("tests/examples/data/" + name + "/config.json"));
  config.update(nlohmann::json::parse(changes));
  write_file(folder / "config.json", config.dump());
  return ModelFolder::open(folder.path());
}

TEST_CASE("GPT-2's aliases win over its own names") {
  const ModelFolder folder = open_with("gpt2", R"({"num_attention_heads": 2, "hidden_size": 8,
      "num_hidden_layers": 1, "max_position_embeddings": 9})");
  CHECK(folder.shape.starts_with("1 layers, width 8, hidden 19, 2 heads"));
  CHECK(folder.context == 9);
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
    CHECK_ERROR(throw Error(open_with("llama-tied", changes).shape), "rope_theta " + theta + " ");
  }
}

TEST_CASE("attention other than causal over the whole text is refused") {
  for (const char* name : {"gpt2", "llama-tied"}) {
    CHECK_ERROR(open_with(name, R"({"is_causal": false})"), "\"is_causal\" is false");
    CHECK_ERROR(open_with(name, R"({"is_causal": null})"), "\"is_causal\" is null");
    CHECK(open_with(name, R"({"is_causal": true})").context == 24);
  }
  CHECK_ERROR(open_with("llama-tied", R"({"model_type": "mistral"})"), "sliding_window");
}

RANKS_TEST("a Llama's padding token gets no gradient from look-ups") {
  on_ranks({1, 2}, [](World& world) {
    const DeviceMesh mesh(world, {{"tp", -1}});
    for (const std::string id : {"30", "-1", "null", "31"}) {
      const ModelFolder folder = open_with("llama-tied", R"({"pad_token_id": )" + id + "}");
      nn::parallelize(*folder.model, mesh, folder.plan);
      load_pretrained(*folder.model, mesh,
                      SafetensorsReader::open(source_path("tests/examples/data/llama-tied")));
      const Tensor tokens = Tensor::from<int64_t>({2, 30}, {1, 2});
      backward(
          sum(folder.model->features(distribute_tensor(tokens, mesh, {Replicate()}), nullptr)));
      const Tensor grad = folder.model->parameters()[0].grad().full_tensor().local();
      const auto is_zero = [&](int row) {
        return distance(grad.narrow(0, row, 1), Tensor::zeros({1, 18})) == 0;
      };
      CHECK_FALSE(is_zero(2));
      CHECK(is_zero(30) == (id == "30" || id == "-1"));
    }
  });
}

}  // namespace
}  // namespace tessera
