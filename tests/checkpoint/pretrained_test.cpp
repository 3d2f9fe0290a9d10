#include "tessera/checkpoint/pretrained.h"

#include "tests/support/files.h"
#include "tests/support/testing.h"
#include "tests/support/tiny_model.h"

namespace tessera::testing {
namespace {

using Weights = std::map<std::string, Tensor>;

Weights tiny_weights() {
  return {{"body.embedding.weight", iota({7, 3}, DType::bfloat16)},
          {"body.layers.0.weight", iota({5, 3})},
          {"body.layers.0.bias", iota({5}, DType::float16)},
          {"body.layers.1.weight", iota({3, 5})},
          {"body.layers.1.bias", iota({3})}};
}

Weights with(const std::string& name, const Tensor& tensor, Weights weights = tiny_weights()) {
  weights[name] = tensor;
  return weights;
}

Weights without(const std::string& name) {
  Weights weights = tiny_weights();
  weights.erase(name);
  return weights;
}

/// Returns the bytes that this rank read.
int64_t load(const TinyModel& model, const DeviceMesh& mesh, const Weights& weights,
             const PretrainedOptions& options = {}) {
  const TemporaryFolder folder;
  save_safetensors(folder / "tiny.safetensors", weights);
  const SafetensorsReader files = SafetensorsReader::open(folder / "tiny.safetensors");
  nn::parallelize(model, mesh, TinyModel::plan());
  load_pretrained(model, mesh, files, options);
  return files.bytes_read();
}

void check_loads(const Weights& weights, const PretrainedOptions& options = {}) {
  on_ranks({1, 4}, [&](World& world) {
    const TinyModel model;
    load(model, DeviceMesh(world, {-1}), weights, options);
    for (const DTensor& weight : model.parameters()) {
      CHECK(identical(weight.full_tensor().local(), iota(weight.shape(), options.dtype)));
    }
  });
}

RANKS_TEST("load_pretrained converts each weight") {
  check_loads(tiny_weights());
  check_loads(tiny_weights(), {.dtype = DType::float64});
}

TEST_CASE("a tied weight may be stored under either name or both") {
  check_loads(with("head.weight", iota({7, 3}), without("body.embedding.weight")));
  check_loads(with("head.weight", iota({7, 3})));
}

TEST_CASE("stored names may lack the optional prefix, and so may those that are ignored") {
  Weights bare = {{"layers.1.mask", iota({2}, DType::uint8)}};
  for (const auto& [name, tensor] : tiny_weights()) bare[name.substr(5)] = tensor;
  check_loads(bare, {.optional_prefix = "body.", .ignored = {"body.layers.*.mask"}});
}

TEST_CASE("nothing is read for the meta device or by a rank outside the mesh") {
  on_ranks({2}, [](World& world) {
    CHECK_EQ(load(TinyModel(), DeviceMesh(world, {-1}, {.device = Device::meta}), tiny_weights()),
             0);
    const int64_t read = load(TinyModel(), DeviceMesh(world, {1}, {.ranks = {1}}), tiny_weights());
    CHECK_EQ(read, world.rank() == 1 ? 26 * 2 + 33 * 4 : 0);
  });
}

TEST_CASE("load_pretrained refuses files for another model, before any parameter changes") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {-1});
    const TinyModel model;
    const std::string last = "body.layers.1.bias";
    CHECK_ERROR(load(model, mesh, without(last)), "tiny.safetensors", last, "missing");
    CHECK_ERROR(load(model, mesh, with(last, iota({4}))), "tiny.safetensors", last, "[4]", "[3]");
    CHECK_ERROR(load(model, mesh, with(last, iota({3}, DType::uint8))), last, "uint8");
    CHECK_ERROR(load(model, mesh, with("head.bias", iota({7}))), "no place", "head.bias");
    CHECK_ERROR(load(model, mesh, tiny_weights(), {.dtype = DType::int64}), "floating", "int64");
    CHECK_FALSE(model.embedding.weight.has_value());
  });
}

TEST_CASE("load_pretrained refuses two different tensors for one tied weight") {
  on_ranks({2}, [](World& world) {
    CHECK_ERROR(
        load(TinyModel(), DeviceMesh(world, {-1}), with("head.weight", Tensor::full({7, 3}, 1.0))),
        "body.embedding.weight", "head.weight", "differ");
  });
}

}  // namespace
}  // namespace tessera::testing
