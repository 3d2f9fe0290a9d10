#include "tessera/autograd/backward.h"
#include "tessera/ops/ops.h"

#include "tests/support/testing.h"
#include "tests/support/tiny_model.h"

namespace tessera::testing {
namespace {

TEST_CASE("a tied weight has both names, and is one parameter") {
  const TinyModel model;
  std::vector<std::string> names;
  for (const nn::NamedParameter& named : model.named_parameters()) names.push_back(named.name);
  CHECK_EQ(names, std::vector<std::string>{"body.embedding.weight", "body.layers.0.weight",
                                           "body.layers.0.bias", "body.layers.1.weight",
                                           "body.layers.1.bias", "head.weight"});
  CHECK_EQ(model.distinct_parameters().size(), 5);
  CHECK_EQ(model.distinct_parameters().front().name, "body.embedding.weight");
  on_ranks({1}, [&](World& world) {
    const TinyModel own;
    nn::initialize(own, DeviceMesh(world, {1}));
    CHECK_EQ(own.parameters().size(), 5);
  });
}

TEST_CASE("a star in a pattern stands for one whole part") {
  CHECK(nn::matches("a.*.c", "a.10.c"));
  CHECK_FALSE(nn::matches("a.*", "a.b.c"));
  CHECK_FALSE(nn::matches("a.*", "a"));
  CHECK_FALSE(nn::matches("a.1", "a.10"));
}

TEST_CASE("a module refuses misuse") {
  struct Twice : nn::Module {
    Twice() {
      add("norm", norm);
      add("norm", norm.weight);
    }
    nn::RMSNorm norm{3};
  };
  CHECK_ERROR(Twice(), "\"norm\"", "taken");
  const TinyModel model;
  CHECK_ERROR(nn::Linear(7, 3, {.tied_weight = model.embedding.weight}), "[3, 7]", "[7, 3]");
  CHECK_ERROR(nn::ModuleList<nn::RMSNorm>()[0], "ModuleList", "no module 0 among 0");
  CHECK_ERROR(model.parameters(), "no value yet", "initialize");
  CHECK_ERROR(model.head.weight.initialize(), "on no mesh");
}

TEST_CASE("a plan cuts along its dim of the mesh, and replicates the rest") {
  on_ranks({4}, [](World& world) {
    const DeviceMesh mesh(world, {{"dp", 2}, {"tp", 2}});
    const TinyModel model;
    nn::parallelize(model, mesh["tp"], TinyModel::plan());
    nn::initialize(model, mesh);
    const Placement expected[] = {Shard(0), Shard(0), Shard(0), Shard(1), Replicate()};
    const std::vector<DTensor> parameters = model.parameters();
    for (size_t i = 0; i < parameters.size(); ++i) {
      CHECK_EQ(to_string(parameters[i].placements()),
               to_string(Placements{Replicate(), expected[i]}));
    }
  });
}

TEST_CASE("a plan that cannot be followed is refused") {
  on_ranks({4}, [](World& world) {
    const DeviceMesh mesh(world, {{"dp", 2}, {"tp", 2}});
    const auto apply = [&](const nn::Plan& plan) {
      nn::parallelize(TinyModel(), mesh["tp"], plan);
    };
    CHECK_ERROR(apply({{"body.layer.*", nn::RowWise{}}}), "\"body.layer.*\" fits no");
    CHECK_ERROR(apply({{"body.layers.*", nn::RowWise{}}, {"body.layers.1", nn::ColumnWise{}}}),
                "body.layers.1.weight", "\"tp\"", "both");
    CHECK_ERROR(apply({{"body.embedding", nn::RowWise{}}, {"head", nn::RowWise{}}}), "head.weight",
                "tied");
    CHECK_ERROR(apply({{"head", nn::ColumnWise{Split::sizes({3, 3})}}}), "head.weight", "7");
    CHECK_ERROR(nn::parallelize(TinyModel(), mesh, TinyModel::plan()), "one dim");

    const TinyModel model;
    model.head.weight.place("head", mesh, -1, Shard(0));
    CHECK_ERROR(model.head.weight.place("head", mesh, -1, Shard(1)), "\"tp\"", "both");
    nn::initialize(model, mesh);
    CHECK_ERROR(nn::parallelize(model, mesh["tp"], TinyModel::plan()), "before initialize");
  });
}

std::vector<Tensor> first_values(const DeviceMesh& mesh, const nn::Plan& plan, uint64_t seed) {
  const TinyModel model;
  nn::parallelize(model, mesh["tp"], plan);
  manual_seed(seed);
  nn::initialize(model, mesh);
  std::vector<Tensor> values;
  for (const DTensor& weight : model.parameters()) values.push_back(weight.full_tensor().local());
  return values;
}

RANKS_TEST("the first values depend on the seed, and on neither mesh nor plan") {
  on_ranks({2, 4, 6}, [](World& world) {
    const DeviceMesh own(world, {{"tp", 1}}, {.ranks = {world.rank()}});
    const std::vector<Tensor> expected = first_values(own, {}, 5);
    CHECK_FALSE(identical(first_values(own, {}, 6)[0], expected[0]));
    for (const int dp : {1, 2}) {
      const std::vector<Tensor> values =
          first_values(DeviceMesh(world, {{"dp", dp}, {"tp", -1}}), TinyModel::plan(), 5);
      CHECK(std::equal(values.begin(), values.end(), expected.begin(), expected.end(), identical));
    }
  });
}

TEST_CASE("a linear layer starts within one over the root of its inputs") {
  on_ranks({1}, [](World& world) {
    const nn::Linear layer(16, 100);
    nn::initialize(layer, DeviceMesh(world, {1}));
    const std::vector<double> values = layer.weight.value().to_vector<double>();
    const auto [least, most] = std::minmax_element(values.begin(), values.end());
    CHECK((*least >= -0.25 && *least < -0.24 && *most > 0.24 && *most <= 0.25));
  });
}

TEST_CASE("a layer far larger than memory runs on the meta device") {
  on_ranks({2}, [](World& world) {
    constexpr int64_t kWide = int64_t{1} << 20;
    const DeviceMesh mesh(world, {{"tp", -1}}, {.device = Device::meta});
    const nn::Linear layer(kWide, kWide + 1);
    nn::parallelize(layer, mesh, {{"", nn::ColumnWise{}}});
    nn::initialize(layer, mesh);
    backward(sum(layer(ones({3, kWide}, mesh))));
    const Tensor gradient = layer.weight.stored().grad().local();
    CHECK_EQ(gradient.shape(), Shape{kWide / 2 + 1 - world.rank(), kWide});
    CHECK_GE(memory_stats(Device::meta).bytes_in_use, 2 * gradient.nbytes());
    CHECK_LT(memory_stats().peak_bytes, kWide);
  });
}

}  // namespace
}  // namespace tessera::testing
