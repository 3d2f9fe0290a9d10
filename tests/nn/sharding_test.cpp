#include "tessera/tessera.h"

#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

using Names = std::vector<std::string>;

struct Stack : nn::Sequential {
  explicit Stack(int layers) {
    for (int i = 0; i < layers; ++i) emplace_back<nn::Linear>(5, 5);
  }
};

void fill(const Stack& model, const DeviceMesh& mesh) {
  manual_seed(1);
  nn::initialize(model, mesh);
}

DTensor loss_of(const Stack& model, const DeviceMesh& mesh, int seed = 2) {
  manual_seed(seed);
  return sum(square(model(randn({7, 5}, mesh, Placements(mesh.ndim(), Shard(0))))));
}

double gradient_error(const Stack& model, const Stack& reference) {
  double largest = 0;
  const std::vector<DTensor> wanted = reference.parameters();
  for (size_t i = 0; i < wanted.size(); ++i) {
    largest = std::max(largest, distance(model.parameters()[i].grad().full_tensor().local(),
                                         wanted[i].grad().local()));
  }
  return largest;
}

RANKS_TEST("a fully sharded unit is gathered ahead of use, again for backward, and reduced once") {
  on_ranks({2, 6}, [](World& world) {
    const DeviceMesh mesh(world, {{"fsdp", -1}});
    const Stack reference(3);
    fill(reference, mesh.local());
    backward(loss_of(reference, mesh.local()));
    const Stack model(3);
    nn::fully_shard(model, mesh);
    fill(model, mesh);
    CHECK(model.parameters()[0].placements() == Placements{Shard(0)});

    Trace trace;
    model.named_parameters()[0].parameter.value();
    CHECK(trace.collective_names() == Names{"all_gather", "all_gather"});
    const DTensor loss = loss_of(model, mesh);
    CHECK(trace.collective_names() == Names(3, "all_gather"));
    trace.clear();
    backward(loss);
    // The last unit is still there, and nothing needs the first one's weight.
    CHECK(trace.collective_names() ==
          Names{"reduce_scatter", "all_gather", "reduce_scatter", "reduce_scatter"});
    CHECK(gradient_error(model, reference) < 1e-5);
    const DTensor again = grad(loss_of(model, mesh), {model.parameters()[2]})[0];
    CHECK(allclose(again, model.parameters()[2].grad(), {.atol = 1e-5}));
  });
}

RANKS_TEST("data parallelism reduces in one bucket, and accumulation puts that off") {
  on_ranks({3, 4}, [](World& world) {
    const DeviceMesh mesh(world, {{"dp", -1}});
    const Stack reference(3);
    fill(reference, mesh.local());
    for (const int seed : {2, 3, 4}) backward(loss_of(reference, mesh.local(), seed));
    const Stack model(3);
    fill(model, mesh);
    const Trace trace;
    for (const int seed : {2, 3}) backward(loss_of(model, mesh, seed), {.reduce_gradients = false});
    CHECK(trace.collectives().empty());
    backward(loss_of(model, mesh, 4));
    CHECK(trace.collective_names() == Names{"all_reduce"});
    CHECK(gradient_error(model, reference) < 1e-5);
  });
}

TEST_CASE("a fully sharded weight is never used stale") {
  simulate(2, [](World& world) {
    const DeviceMesh mesh(world, {{"fsdp", 2}});
    const Stack model(3);
    nn::fully_shard(model, mesh);
    fill(model, mesh);
    const DTensor before = loss_of(model, mesh);
    {
      const NoGrad unrecorded;
      for (DTensor parameter : model.parameters()) fill_(parameter, 0);
    }
    CHECK(model.named_parameters().back().parameter.value().to_vector<float>() ==
          std::vector<float>(5));
    CHECK(loss_of(model, mesh).item<float>() == 0);
    CHECK_ERROR(backward(before), "has changed since the forward pass");
  });
}

TEST_CASE("fully_shard refuses a pattern without a module, and the wrong order") {
  simulate(4, [](World& world) {
    const DeviceMesh mesh(world, {{"fsdp", 2}, {"tp", 2}});
    CHECK_ERROR(nn::fully_shard(Stack(1), mesh["fsdp"], {.units = {"blocks.*"}}), "\"blocks.*\"");
    CHECK_ERROR(nn::fully_shard(Stack(1), mesh), "one dim");
    CHECK_ERROR(nn::parallelize(Stack(1), mesh["tp"], {{"norm", nn::SequenceParallel{}}}),
                "\"norm\"");
    const Stack model(1);
    nn::fully_shard(model, mesh["fsdp"]);
    CHECK_ERROR(nn::parallelize(model, mesh["tp"], {{"0", nn::ColumnWise{}}}),
                "before fully_shard");
    CHECK_ERROR(nn::fully_shard(model, mesh["fsdp"]), "already");
  });
}

TEST_CASE("recomputation frees activations, and repeats dropout exactly") {
  simulate(2, [](World& world) {
    const DeviceMesh mesh(world, {2});
    const DTensor x = randn({64, 64}, mesh, {Shard(0)}).requires_grad();
    const auto deep = [](const std::vector<DTensor>& in) {
      DTensor y = in[0];
      for (int i = 0; i < 10; ++i) y = tanh(dropout(y, 0.1));
      return y;
    };
    const auto run = [&](bool again) {
      manual_seed(5);
      const int64_t before = memory_stats().bytes_in_use;
      const DTensor loss = sum(again ? recompute(deep, {x}) : deep({x}));
      const int64_t kept = memory_stats().bytes_in_use - before;
      const GeneratorState after = generator_state();
      const Tensor gradient = grad(loss, {x})[0].local();
      CHECK(generator_state() == after);
      return std::pair(kept, gradient);
    };
    const auto [plain_bytes, plain] = run(false);
    const auto [bytes, recomputed] = run(true);
    CHECK(identical(plain, recomputed));
    CHECK(plain_bytes > 10 * x.local().nbytes());
    CHECK(bytes < x.local().nbytes());

    int calls = 0;
    const auto fickle = [&](const std::vector<DTensor>& in) {
      return ++calls == 1 ? exp(in[0]) : in[0];
    };
    CHECK_ERROR(backward(sum(recompute(fickle, {x}))), "recompute", "differs");
  });
}

TEST_CASE("a buffer is no parameter, and dropout stops outside training") {
  struct Model : nn::Module {
    Model() {
      add("count", count);
      add("drop", drop);
    }
    nn::Parameter count{{2}, nn::constant(3), {.trainable = false}};
    nn::Dropout drop{1};
  };
  simulate(1, [](World& world) {
    const Model model;
    nn::initialize(model, DeviceMesh(world, {1}));
    CHECK(model.parameters().empty());
    CHECK_FALSE(model.count.value().needs_grad());
    CHECK(model.drop(model.count.value()).to_vector<int>() == std::vector{0, 0});
    model.train(false);
    CHECK(model.drop(model.count.value()).to_vector<int>() == std::vector{3, 3});
  });
}

TEST_CASE("what a recomputed function uses must not change before backward") {
  simulate(2, [](World& world) {
    for (const bool sharded : {false, true}) {
      const DeviceMesh mesh(world, {{"fsdp", 2}});
      const Stack model(2);
      if (sharded) nn::fully_shard(model, mesh);
      fill(model, mesh);
      DTensor x = randn({4, 5}, mesh, {Shard(0)});
      DTensor scale = ones({5}, mesh);
      const auto block = [&](const std::vector<DTensor>& in) { return tanh(model(in[0]) * scale); };
      const auto loss = [&] { return sum(recompute(block, {x})); };
      DTensor stale = loss();
      scale *= 2;
      CHECK_ERROR(backward(stale), "recompute", "[5]", "has changed");
      stale = loss();
      const DTensor fresh = loss();
      x *= 2;
      backward(fresh);
      nn::SGD(model.parameters()).step();
      CHECK_ERROR(backward(stale), "has changed");
    }
  });
}

TEST_CASE("a parameter's value behaves alike with and without full sharding") {
  const auto gradient_on = [](int ranks) {
    return simulate(ranks,
                    [](World& world) {
                      const DeviceMesh mesh(world, {{"fsdp", -1}});
                      const nn::Linear layer(5, 5);
                      nn::fully_shard(layer, mesh);
                      nn::initialize(layer, mesh);
                      DTensor snapshot;
                      {
                        const NoGrad unrecorded;
                        DTensor value = layer.weight.value();
                        snapshot = clone(value);
                        value *= 0;
                        DTensor stored = layer.weight.stored();
                        stored *= 2;
                      }
                      const DTensor x = linear(layer(randn({4, 5}, mesh, {Shard(0)})), snapshot);
                      const auto block = [](const std::vector<DTensor>& in) {
                        return tanh(linear(in[0], in[1]));
                      };
                      backward(sum(recompute(block, {x, layer.weight.value()})));
                      return layer.weight.stored().grad().full_tensor().local();
                    })
        .reconcile();
  };
  CHECK(distance(gradient_on(1), Tensor::full({5, 5}, 0)) > 0.1);
  CHECK(distance(gradient_on(3), gradient_on(1)) < 1e-5);
}

TEST_CASE("units with transposed or frozen weights are still reduced one by one") {
  simulate(2, [](World& world) {
    const DeviceMesh mesh(world, {{"fsdp", 2}});
    nn::Sequential model;
    for (int i = 0; i < 3; ++i) {
      model.emplace_back<nn::Linear>(5, 5, nn::LinearOptions{.transposed = true});
    }
    nn::fully_shard(model, mesh);
    nn::initialize(model, mesh);
    for (const nn::NamedParameter& named : model.named_parameters()) {
      if (named.name.ends_with("bias")) named.parameter.stored().requires_grad(false);
    }
    CHECK(model.parameters().size() == 3);
    // What one rank keeps alive must not change what it gathers.
    DTensor kept = model.named_parameters()[0].parameter.value();
    if (world.rank() != 0) kept = {};
    const DTensor loss = sum(model(randn({4, 5}, mesh, {Shard(0)})));
    const Trace trace;
    backward(loss);
    CHECK(trace.collective_names() ==
          Names{"reduce_scatter", "all_gather", "reduce_scatter", "reduce_scatter"});
  });
}

}  // namespace
}  // namespace tessera::testing
