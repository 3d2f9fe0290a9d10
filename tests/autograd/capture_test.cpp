#include "tessera/models/plans.h"
#include "tessera/tessera.h"

#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

using Tensors = std::vector<DTensor>;
using Floats = std::vector<float>;

TEST_CASE("a graph prints its ops, attributes and types, forward and backward") {
  simulate(2, [](World& world) {
    const DeviceMesh mesh(world, {2});
    const Tensors inputs = {ones({4, 3}, mesh, {Shard(1)}), ones({3}, mesh).requires_grad()};
    const auto step = [](const Tensors& in) {
      const nn::ModuleScope scope("a \"b\"");
      const DTensor y = rms_norm(in[0], in[1], {.eps = 0.25});
      backward(y, {.grad = in[0]});
      return Tensors{y};
    };
    const graph::Graph captured = graph::capture(step, inputs);
    CHECK_EQ(to_string(captured),
             "%0 = input(): float32[4, 3]\n"
             "%1 = input(): float32[3]\n"
             "%2 = norm(%0, %1) {eps=0.25, centered=false, has_weight=true, has_bias=false}: "
             "float32[4, 3] in a \"b\"\n"
             "%3 = redistribute_like(%0, %2): float32[4, 3] in a \"b\" (backward)\n"
             "%4 = norm_backward(%0, %3, %1) {eps=0.25, centered=false, has_weight=true, "
             "has_bias=false}: float32[4, 3], float32[3] in a \"b\" (backward)\n"
             "add_to_grad(%4.1) {input=1} (backward)\n"
             "output(%2)\n");
    const std::string dot = to_graphviz(captured);
    CHECK_NE(dot.find("has_bias=false\\na \\\"b\\\"\", style=dashed];"), std::string::npos);
    CHECK_NE(dot.find("1 -> 2 [label=\"float32[3]\"];"), std::string::npos);
    // Layouts leave no trace in it.
    CHECK(graph::capture(step, {ones({4, 3}, mesh), ones({3}, mesh).requires_grad()}).nodes() ==
          captured.nodes());
  });
}

/// A small Llama with dropout and its optimizer, cut along those of the dims that the mesh has.
struct Trainee {
  Trainee(World& world, const std::string& dims, bool recomputes = false)
      : mesh(world, parse_mesh_dims(dims),
             {.ranks = dims == "dp=1" ? std::vector{world.rank()} : std::vector<int>()}),
        llama(models::DecoderConfig{.vocabulary = 37,
                                    .layers = 2,
                                    .width = 12,
                                    .hidden = 14,
                                    .heads = 6,
                                    .kv_heads = 2,
                                    .dropout = 0.1,
                                    .recompute = recomputes}) {
    if (dims.find("tp") != std::string::npos)
      nn::parallelize(llama, mesh["tp"], models::tensor_parallel_plan(llama.config()));
    if (dims.find("fsdp") != std::string::npos) nn::fully_shard(llama, mesh["fsdp"]);
    manual_seed(1);
    nn::initialize(llama, mesh);
  }

  /// A new batch, cut along the first mesh dim, and the parameters.
  Tensors inputs() const {
    Placements placements(mesh.ndim());
    placements[0] = Shard(mesh.names()[0] == "cp" ? 1 : 0);
    Tensors all = {randint(0, 37, {3, 5}, mesh, placements),
                   randint(0, 37, {3, 5}, mesh, placements)};
    for (const DTensor& parameter : llama.parameters()) all.push_back(parameter);
    return all;
  }

  graph::Function step() const {
    return [this](const Tensors& in) {
      const DTensor loss = cross_entropy(flatten((llama)(in[0]), 0, 1), flatten(in[1]));
      backward(loss);
      return Tensors{loss};
    };
  }

  Tensor losses(const graph::Function& run) const {
    nn::AdamW optimizer(llama.parameters(), {.lr = 0.02});
    Floats all;
    for (int i = 0; i < 4; ++i) {
      all.push_back(run(inputs())[0].item<float>());
      optimizer.step();
      optimizer.zero_grad();
    }
    return Tensor::from(all);
  }

  DeviceMesh mesh;
  models::Decoder llama;
};

RANKS_TEST("a captured Llama step replays on other meshes with the losses of one rank") {
  on_ranks({6}, [](World& world) {
    const Trainee alone(world, "dp=1");
    const Tensor wanted = alone.losses(alone.step());
    for (const char* from : {"dp=1", "fsdp=3,tp=2"}) {
      const Trainee source(world, from, true);
      const graph::Graph captured = graph::capture(source.step(), source.inputs());
      for (const char* to : {"dp=1", "dp=2,tp=3", "fsdp=6", "cp=3,tp=2"}) {
        INFO(std::string(from), " to ", std::string(to));
        CHECK_LT(distance(Trainee(world, to).losses(captured), wanted), 1e-4);
      }
    }
  });
}

TEST_CASE("a replay makes the collectives of the eager step, also in another world") {
  const std::vector<std::shared_ptr<graph::Graph>> captured = simulate(1, [](World& world) {
    const Trainee source(world, "dp=1");
    return std::make_shared<graph::Graph>(graph::capture(source.step(), source.inputs()));
  });
  simulate(4, [&](World& world) {
    const auto traffic = [&](bool replays) {
      const Trainee trainee(world, "dp=2,tp=2");
      const Trace trace;
      trainee.losses(replays ? *captured[0] : trainee.step());
      return std::pair(trace.collective_names(), trace.received_bytes());
    };
    CHECK(traffic(true) == traffic(false));
  });
}

RANKS_TEST("a replay changes inputs in place, checks values and takes second gradients") {
  on_ranks({3}, [](World& world) {
    const DeviceMesh mesh(world, {3});
    const DTensor offset = full({2}, 10., mesh);
    const auto step = [&](Tensors in) {
      write_slice_(in[0] += 1, narrow(offset, 0, 0, 1), 0, 0);
      const DTensor x = index_select(in[0], 0, 3 % in[1]).requires_grad();
      const DTensor first = grad(sum(x * x * x), {x}, {.create_graph = true})[0];
      return Tensors{grad(sum(first), {x})[0] + offset};
    };
    const auto indices = [&](int64_t first) {
      return arange(first, first + 2, 1, mesh, {Shard(0)});
    };
    const graph::Graph captured = graph::capture(step, {zeros({4}, mesh), indices(1)});
    const DTensor state = arange(0., 4., 1., mesh, {Shard(0)});
    CHECK_EQ(captured({state, indices(2)})[0].to_vector<float>(), Floats{22, 70});
    CHECK_EQ(state.to_vector<float>(), Floats{10, 2, 3, 4});
    CHECK_ERROR(captured({state, zeros({2}, mesh, {}, {.dtype = DType::int64})}), "divisor is 0");
    CHECK_ERROR(captured({state}), "2 inputs, not 1");
    CHECK_ERROR(captured({zeros({5}, mesh), indices(1)}), "input 0", "[5]", "[4]");
  });
}

TEST_CASE("what cannot be captured is refused by name") {
  const Op by_hand("by_hand", [](const Signature&) { return Rule(); });
  simulate(2, [&](World& world) {
    const DeviceMesh mesh(world, {2});
    const DTensor x = ones({4}, mesh, {Shard(0)}).requires_grad();
    const auto tried = [&](const std::function<void()>& body) {
      return graph::capture([&](const Tensors&) { return body(), Tensors(); }, {x});
    };
    nn::SGD optimizer({x});
    DTensor outside = ones({4}, mesh);
    const DTensor cut = ones({4}, mesh, {Shard(0)});
    const DTensor weight = ones({4}, mesh).requires_grad();
    CHECK_ERROR(tried([&] { sum(x).item<float>(); }), "capture: item", "reads a value");
    CHECK_ERROR(tried([&] { allclose(x, x); }), "capture: allclose");
    CHECK_ERROR(tried([&] { x.local(); }), "capture: local");
    CHECK_ERROR(tried([&] { x.full_tensor(); }), "capture: full_tensor");
    CHECK_ERROR(tried([&] { bincount(arange(3, mesh)); }), "capture: bincount");
    CHECK_ERROR(tried([&] { manual_seed(1); }), "capture: manual_seed");
    CHECK_ERROR(tried([&] { optimizer.step(); }), "capture:", "optimizers");
    CHECK_ERROR(tried([&] { const Call call(by_hand, {x}); }), "capture: by_hand", "OpDefinition");
    CHECK_ERROR(tried([&] { outside += 1; }), "in-place", "among the inputs");
    CHECK_ERROR(tried([&] { x + cut; }), "add", "not replicated", "among the inputs");
    CHECK_ERROR(tried([&] { x* weight; }), "mul", "needs gradients");
    const nn::LayerNorm frozen(4);
    nn::initialize(frozen, mesh);
    frozen.weight.stored().requires_grad(false);
    CHECK_ERROR(tried([&] { frozen.weight.value(); }), "a parameter", "among the inputs");
    CHECK_ERROR(tried([&] { ones({}, mesh.local()); }), "one mesh");
    const DTensor earlier = x * 2;
    CHECK_ERROR(tried([&] { backward(earlier, {.grad = outside}); }), "backward",
                "needs gradients");
    CHECK_ERROR(
        graph::capture([](const Tensors& in) { return Tensors{in[0].requires_grad()}; }, {cut}),
        "requires_grad", "input 0");

    const graph::Graph step = tried([&] { backward(sum(x)); });
    register_hook(weight, [](const DTensor& g) { return g * 0; });
    CHECK_ERROR(step({weight}), "input 0", "hook");
    const graph::Graph update = graph::capture([](Tensors in) { return Tensors{in[0] += in[1]}; },
                                               {clone(outside), outside});
    CHECK_ERROR(update({outside, outside}), "input 0", "twice");
    CHECK_ERROR(update({outside, ones({4}, mesh.local())}), "input 1", "one mesh");
    CHECK_EQ(sum(x + outside).item<float>(), 8);
  });
}

}  // namespace
}  // namespace tessera::testing
