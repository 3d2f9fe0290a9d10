#include <sstream>

#include "tessera/tessera.h"

#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

struct Stage : nn::Layer {
  Stage() {
    add("up", up);
    add("drop", drop);
  }
  DTensor forward(const DTensor& x) const override { return drop(up(x)); }

  nn::Linear up{5, 5, {.bias = false}};
  nn::Dropout drop{0.5};
};

struct Tower : nn::Layer {
  Tower() {
    add("scale", scale);
    add("stages", stages);
    add("head", head);
    for (int i = 0; i < 3; ++i) stages.emplace_back();
  }
  DTensor forward(const DTensor& x) const override {
    DTensor y = x;
    for (const Stage& stage : stages) y = stage(y);
    return y;
  }

  nn::Parameter scale{{5, 5}, nn::constant(1), {.trainable = false}};
  nn::ModuleList<Stage> stages;
  nn::Linear head{5, 5, {.bias = false, .tied_weight = scale}};
};

static_assert(std::ranges::forward_range<nn::ModuleList<Stage>>);

TEST_CASE("eval reaches every part, and a list gives its modules in order") {
  const Tower tower;
  tower.eval();
  std::string paths;
  for (const Stage& stage : tower.stages) {
    CHECK_EQ(stage.drop.probability(), 0);
    paths += stage.path() + " ";
  }
  CHECK_EQ(paths, "stages.0 stages.1 stages.2 ");
}

TEST_CASE("activation layers give what their ops give") {
  simulate(2, [](World& world) {
    const DTensor x = linspace(-2, 2, 5, DeviceMesh(world, {2}), {Shard(0)});
    const std::pair<DTensor, DTensor> results[] = {
        {nn::Identity()(x), x},
        {nn::ReLU()(x), relu(x)},
        {nn::SiLU()(x), silu(x)},
        {nn::Sigmoid()(x), sigmoid(x)},
        {nn::Tanh()(x), tanh(x)},
        {nn::Mish()(x), mish(x)},
        {nn::LogSigmoid()(x), logsigmoid(x)},
        {nn::GELU({.approximate = true})(x), gelu(x, {.approximate = true})},
        {nn::Softplus({.beta = 2})(x), softplus(x, {.beta = 2})},
        {nn::LeakyReLU()(x), leaky_relu(x)},
        {nn::ELU(3)(x), elu(x, 3)},
        {nn::Softmax(0)(x), softmax(x, 0)},
        {nn::LogSoftmax(0)(x), log_softmax(x, 0)}};
    for (const auto& [found, wanted] : results)
      CHECK_EQ(found.to_vector<float>(), wanted.to_vector<float>());
  });
}

TEST_CASE("a summary shows shapes, placements and each rank's bytes, before any value") {
  simulate(3, [](World& world) {
    const DeviceMesh mesh(world, {{"tp", 3}});
    const Tower tower;
    CHECK(nn::module_summary(tower).find("float32[5, 5]      not placed") != std::string::npos);
    nn::parallelize(tower, mesh, {{"stages.*.up", nn::ColumnWise{}}});
    std::ostringstream out;
    out << tower;
    CHECK_EQ(out.str(),
             "Tower                              placements                    on a rank\n"
             "  scale         float32[5, 5]      (Replicate) on mesh(tp=3)         100 B\n"
             "  stages        ModuleList<Stage>\n"
             "    0-2         3 x Stage\n"
             "      up        Linear\n"
             "        weight  float32[5, 5]      (Shard(0)) on mesh(tp=3)   20 B to 40 B\n"
             "      drop      Dropout\n"
             "  head          Linear\n"
             "    weight      tied to scale\n"
             "100 elements, of which 75 are trained\n"
             "ranks 0-1: 220 B\n"
             "rank 2: 160 B\n");
    nn::initialize(tower, mesh);
    CHECK_EQ(nn::module_summary(tower), out.str());
  });
}

TEST_CASE("an error names the innermost layer, and a layer that was never added") {
  struct OwnError : Error {
    using Error::Error;
  };
  struct Failing : nn::Layer {
    DTensor forward(const DTensor& /*x*/) const override { throw OwnError("own"); }
  };
  struct Forgetful : nn::Layer {
    DTensor forward(const DTensor& x) const override { return up(x); }
    nn::Linear up{4, 4};
  };
  simulate(1, [](World& world) {
    const DeviceMesh mesh(world, {1});
    const DTensor x = ones({2, 4}, mesh);
    const Tower tower;
    nn::initialize(tower, mesh);
    CHECK_THROWS_WITH_AS(tower(x), doctest::Contains(" (in the Linear \"stages.0.up\")"), Error);
    CHECK_FALSE(missing_words([&] { tower(x); }, {"in the Stage"}).empty());

    const Forgetful forgetful;
    nn::initialize(forgetful, mesh);
    CHECK_ERROR(forgetful(x), "the Linear, for which no module has called add()",
                "(in the Forgetful)");
    CHECK_THROWS_AS(Failing()(x), OwnError);
  });
}

}  // namespace
}  // namespace tessera::testing
