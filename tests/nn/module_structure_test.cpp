// Modules of unusual structure: empty, circular and very large.

#include "tessera/autograd/backward.h"
#include "tessera/inspect/dry_run.h"
#include "tessera/nn/fully_shard.h"
#include "tessera/nn/layers.h"
#include "tessera/nn/parallelize.h"
#include "tessera/ops/ops.h"

#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

struct PassThrough : nn::Layer {
  DTensor forward(const DTensor& x) const override { return x; }
};

struct Open : nn::Module {
  using Module::add;
};

TEST_CASE("a layer that leaves its input as it is still gives a new tensor") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {{"tp", 2}});
    const nn::Sequential empty;
    nn::Sequential adapted;
    adapted.emplace_back<PassThrough>();
    nn::parallelize(adapted, mesh, {{"0", nn::Input{Shard(0)}}, {"0", nn::Output{Shard(0)}}});
    const PassThrough identity;
    for (const nn::Layer* layer : std::vector<const nn::Layer*>{&empty, &adapted, &identity}) {
      const DTensor x = ones({3}, mesh, {Shard(0)});
      DTensor y = (*layer)(x);
      CHECK(y.local().bytes() == x.local().bytes());
      y += 1;
      CHECK_EQ(x.to_vector<int>(), std::vector{1, 1, 1});
      CHECK_EQ(y.to_vector<int>(), std::vector{2, 2, 2});
      backward(sum((*layer)(x.requires_grad()) * 3));
      CHECK_EQ(x.grad().to_vector<int>(), std::vector{3, 3, 3});
    }
  });
}

TEST_CASE("a module cannot contain itself, but may hold one part twice") {
  Open outer;
  Open middle;
  Open inner;
  CHECK_ERROR(outer.add("self", outer), "\"self\"", "contain itself");
  outer.add("middle", middle);
  middle.add("inner", inner);
  CHECK_ERROR(inner.add("back", outer), "contain itself", "\"back.middle.inner\"");
  CHECK_EQ(inner.path(), "middle.inner");
  outer.add("self", inner);
  CHECK_EQ(outer.named_modules().size(), 4);
  CHECK_ERROR(outer.add("self", middle), "\"self\"", "taken");
  CHECK_ERROR(outer.add("middle", nn::Parameter({1}, nn::constant(0))), "\"middle\"", "taken");
}

// Where the cost grows with the square of the count, this takes many minutes.
TEST_CASE("a model of very many parameters is listed, planned and sharded") {
  const auto program = [](World& world) {
    constexpr int kLayers = 50'000;
    const DeviceMesh mesh(world, {{"fsdp", 2}, {"tp", 2}});
    nn::ModuleList<nn::Linear> model;
    nn::Plan plan;
    for (int i = 0; i < kLayers; ++i) {
      model.emplace_back(2, 4);
      if (i % 2 == 1) plan.push_back({std::to_string(i), nn::ColumnWise{}});
    }
    model.emplace_back(2, 4, nn::LinearOptions{.bias = false, .tied_weight = model[0].weight});
    CHECK_EQ(model.named_parameters().size(), 2 * kLayers + 1);
    CHECK_EQ(model.distinct_parameters().size(), 2 * kLayers);
    nn::parallelize(model, mesh["tp"], plan);
    CHECK(model[1].weight.placements()[1] == Shard(0));
    CHECK(model[10].weight.placements()[1].is_replicate());
    nn::fully_shard(model, mesh["fsdp"]);
    CHECK(model[kLayers - 1].bias.placements()[0].shard() != nullptr);
  };
  dry_run(4, program);
}

}  // namespace
}  // namespace tessera::testing
